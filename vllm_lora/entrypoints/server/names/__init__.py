"""What each adapter's name means: a loaded version, or the last good one of a folder."""
