"""From files, folders and Hub names to plain rows."""
