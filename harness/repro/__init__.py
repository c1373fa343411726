"""Store a failing case as a bundle, replay it, and export it as a script."""
