"""The History screens. Nothing imports them before they are asked for."""
