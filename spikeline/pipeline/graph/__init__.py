"""Graph files and the validated DAG. Nothing here accesses a store."""
