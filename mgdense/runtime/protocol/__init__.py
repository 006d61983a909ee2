"""What the client, the scheduler and the workers must agree on."""
