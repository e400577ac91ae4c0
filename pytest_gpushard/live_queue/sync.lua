-- Do all that one member asks for, in one atomic step. Sending a request twice does no harm.
--
-- open    hash: the first unit of an unclaimed range -> its stop, negative if it was returned
-- leases  hash: a claimed unit that is not finished -> the member that holds it
-- beats   sorted set: each member that holds a lease, by the time of its last call
-- log     text: the units that this member has finished
local queue, open, leases, beats, log = unpack(KEYS)
local ask = cjson.decode(ARGV[1])
if redis.call("HGET", queue, "id") ~= ask.queue then
  return nil
end
-- Without one of its keys the queue would look finished. The next shard opens a new one.
for i = 2, #KEYS do
  if redis.call("EXISTS", KEYS[i]) < redis.call("HEXISTS", queue, "needs " .. KEYS[i]) then
    redis.call("DEL", queue)
    return nil
  end
end
local time = redis.call("TIME")
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function finish(unit)
  if redis.call("HGET", leases, unit) == ask.member then
    redis.call("HDEL", leases, unit)
  end
end

local function claim(start, stop)
  local old = tonumber(redis.call("HGET", open, start))
  if not old or math.abs(old) < stop then
    return redis.call("HGET", leases, start) == ask.member
  end
  redis.call("HDEL", open, start)
  if stop < math.abs(old) then
    redis.call("HSET", open, stop, old)
  end
  for unit = start, stop - 1 do
    redis.call("HSET", leases, unit, ask.member)
  end
  return true
end

local function release(member)
  local all, units = redis.call("HGETALL", leases), {}
  for i = 1, #all, 2 do
    if all[i + 1] == member then
      table.insert(units, tonumber(all[i]))
      redis.call("HDEL", leases, all[i])
    end
  end
  table.sort(units)
  local start = units[1]
  for i, unit in ipairs(units) do
    if units[i + 1] ~= unit + 1 then
      redis.call("HSET", open, start, -(unit + 1))
      start = units[i + 1]
    end
  end
  redis.call("ZREM", beats, member)
end

for _, unit in ipairs(ask.finished) do
  finish(unit)
end
if ask.log ~= "" then
  redis.call("APPEND", log, ask.log)
end

local is_revoked = ask.holds and not redis.call("ZSCORE", beats, ask.member)
local is_granted = ask.start < ask.stop and claim(ask.start, ask.stop)
if ask.leaves then
  release(ask.member)
elseif is_granted or (ask.holds and not is_revoked) then
  redis.call("ZADD", beats, now, ask.member)
else
  redis.call("ZREM", beats, ask.member)
end
for _, silent in ipairs(redis.call("ZRANGEBYSCORE", beats, "-inf", now - ask.lease)) do
  release(silent)
end

local lifetime = redis.call("PTTL", queue)
for i = 2, #KEYS do
  if redis.call("PEXPIRE", KEYS[i], lifetime) == 1 then
    redis.call("HSET", queue, "needs " .. KEYS[i], 1)
  else
    redis.call("HDEL", queue, "needs " .. KEYS[i])
  end
end
return {
  now,
  tonumber(redis.call("ZRANGE", beats, 0, 0, "WITHSCORES")[2]) or now,
  is_revoked and 1 or 0,
  is_granted and 1 or 0,
  ask.looks and table.concat(redis.call("HGETALL", open), " ") or "",
}
