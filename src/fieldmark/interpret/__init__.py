"""Why a model gives a photo its label: class activation maps, neighbours and patches."""
