"""The test of bias, for a result that no exact run has judged."""
