"""The vocabulary in which families tell their stories, and the checks that follow from it."""
