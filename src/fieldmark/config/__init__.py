"""From what the user gave to a `RunConfig`, which is resolved once."""
