"""Photos to features: computed once, and kept across commands."""
