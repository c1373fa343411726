"""Judge a real call, which needs no declaration, and store it as a bundle."""
