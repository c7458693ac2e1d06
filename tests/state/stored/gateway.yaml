version: 1
admin_key: admin
tokenizer: none
request_log: requests.jsonl
discovery: {file: backends.yaml}
tenants:
  red: {keys: k-red, requests_per_minute: 10}
