"""What FastAPI cannot see of the API: headers, typed answers, and what each field means."""
