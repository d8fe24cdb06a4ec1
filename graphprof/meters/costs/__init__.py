"""What each of torch's ops costs, in arithmetic and in moved bytes."""
