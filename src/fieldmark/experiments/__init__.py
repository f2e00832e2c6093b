"""Many runs: tune, compare and reproduce."""
