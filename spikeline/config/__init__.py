"""YAML documents, shared by graphs and training configs."""
