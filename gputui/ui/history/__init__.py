"""The History screens. They need scipy, so nothing imports them before they are asked for."""
