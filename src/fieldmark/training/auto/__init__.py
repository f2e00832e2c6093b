"""`--method auto`: the best model that the time allows."""
