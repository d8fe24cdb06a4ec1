"""The recording, its metrics, its graph and its storage. Nothing here imports torch."""
