"""The host's side: requests, scheduling, and launching each step's programs."""
