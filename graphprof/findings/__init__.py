"""Why a run is slow, concluded from its recording alone."""
