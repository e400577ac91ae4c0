-- Return a queue's id and layout. If there is no whole queue, open one from the arguments, if any.
local queue, open = unpack(KEYS)
local id, layout, seconds = ARGV[1], ARGV[2], ARGV[3]

-- A server that is short of memory drops single keys. The queue names each key that it needs.
for _, field in ipairs(redis.call("HKEYS", queue)) do
  local key = string.match(field, "^needs (.*)")
  if key and redis.call("EXISTS", key) == 0 then
    redis.call("DEL", queue)
  end
end

if id and redis.call("HSETNX", queue, "id", id) == 1 then
  redis.call("HSET", queue, "layout", layout)
  redis.call("DEL", unpack(KEYS, 2))
  local start = 0
  for _, stop in ipairs(cjson.decode(ARGV[4])) do
    redis.call("HSET", open, start, stop)
    redis.call("HSET", queue, "needs " .. open, 1)
    start = stop
  end
  redis.call("EXPIRE", queue, seconds)
  redis.call("EXPIRE", open, seconds)
end
return redis.call("HMGET", queue, "id", "layout")
