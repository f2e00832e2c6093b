"""The run folder: formats, versions, atomic writes."""
