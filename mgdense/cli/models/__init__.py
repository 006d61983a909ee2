"""What the commands that fit or apply a model share."""
