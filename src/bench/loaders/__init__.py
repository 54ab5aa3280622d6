"""One adapter for each library. An adapter imports its library only when it is opened, and times nothing."""
