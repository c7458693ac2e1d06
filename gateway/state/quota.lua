-- Does what quota.py does, on Redis's clock.
-- KEYS: buckets, streams. ARGV: action, the three limits, tokens, a stream's seconds, streams...
local action, tokens, lasts = ARGV[1], tonumber(ARGV[5]), tonumber(ARGV[6])
local most_requests, most_tokens, most_streams = tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4])
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6
local kept = redis.call('HMGET', KEYS[1], 'requests', 'tokens', 'updated')
local minutes = math.max(now - (tonumber(kept[3]) or now), 0) / 60
local requests_left = math.min((tonumber(kept[1]) or most_requests) + minutes * most_requests, most_requests)
local tokens_left = math.min((tonumber(kept[2]) or most_tokens) + minutes * most_tokens, most_tokens)

local exceeded = ''
if action == 'admit' then
  redis.call('ZREMRANGEBYSCORE', KEYS[2], '-inf', now)
  if most_streams > 0 and redis.call('ZCARD', KEYS[2]) >= most_streams then exceeded = 'streams' end
  if most_tokens > 0 and tokens_left < math.min(tokens, most_tokens) then exceeded = 'tokens' end
  if most_requests > 0 and requests_left < 1 then exceeded = 'requests' end
end
if exceeded == '' then
  if action == 'admit' and most_requests > 0 then requests_left = requests_left - 1 end
  if most_tokens > 0 then tokens_left = tokens_left - tokens end
  for i = 7, most_streams > 0 and #ARGV or 0 do
    if action == 'end' then redis.call('ZREM', KEYS[2], ARGV[i])
    else redis.call('ZADD', KEYS[2], now + lasts, ARGV[i]) end
  end
end
redis.call('HSET', KEYS[1], 'requests', requests_left, 'tokens', tokens_left, 'updated', now)
-- A debt is kept until it has been paid off.
redis.call('EXPIRE', KEYS[1], math.ceil(120 - 60 * math.min(tokens_left, 0) / math.max(most_tokens, 1)))
redis.call('EXPIRE', KEYS[2], math.ceil(lasts))
return {exceeded, tostring(requests_left), tostring(tokens_left)}
