"""The engine that runs PTX."""
