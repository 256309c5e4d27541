"""DuckDB connections and the analysis of SQL expressions."""
