"""`cdfsl report`: from work directories to a table of methods by data sets."""
