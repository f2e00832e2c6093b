"""From files to labelled, decoded photos."""
