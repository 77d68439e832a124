"""Recording the files that trials read, to detect changes before a sweep resumes."""
