"""Show an outcome in a terminal, as HTML, Markdown or JSON, and as DataFrames."""
