"""The labelling page: JSON routes on a `Labelling`, and the static files that call them."""
