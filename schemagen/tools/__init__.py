"""What the command needs from the runtime."""
