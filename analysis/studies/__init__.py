"""Which runs to make: a policy that knows no clock, and an executor that follows it."""
