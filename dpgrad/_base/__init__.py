"""What every other package builds on: checks of arguments, containers, and torch's private names."""
