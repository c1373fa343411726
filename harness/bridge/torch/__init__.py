"""The private interfaces of torch: its dispatcher, the fake GPU and guard bands."""
