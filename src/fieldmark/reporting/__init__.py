"""HTML pages, tables and plots of runs, explanations and studies."""
