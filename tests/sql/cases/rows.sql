-- One expression a line, over the table in conftest.py. After `=>` stands what DuckDB is asked, if that differs.
-- Arithmetic
i + j
i - j
i * j
-i
i + f
f - g
f * g
-f
m + n
m - i
m * n
m * (1 - n) * (1 + n)
-m
m + f
i * 0.5 => (i * 0.5)::double
0.1 + 0.2 => (0.1 + 0.2)::double
-9223372036854775808
99999999999999999999.5 => 99999999999999999999.5::double
1e3
i / j => i / nullif(j, 0)
f / g => f / nullif(g, 0)
m / n => m / nullif(n, 0)
i / 0 => null::double
i // j => i // nullif(j, 0)
f // 2
i % j => i % nullif(j, 0)
f % g => f % nullif(g, 0)
m % n => m % nullif(n, 0)
mod(i, 3)
big % -1 => big % 1
big + 0
big // 7
i + '1'
small * small => small::bigint * small
tiny - 200 => tiny::bigint - 200
single * 2 => single::text::double * 2
2 ** j
pow(f, 2)
power(abs(f), g)
pow(f, 0.5)
abs(i)
abs(f)
abs(m)
sign(i)
sign(odd)
sign(m)
round(f)
round(f, 2)
round(f, -1)
round(f, j) => round(f, j::int)
round(odd, 2)
round(m)
round(m, 1)
round(m, 5)
round(m, -1)
round(i)
round(i, -1)
round(i, 2)
round(i, -50)
trunc(f)
trunc(f, 1)
trunc(m)
trunc(m, 1)
trunc(i, -1)
floor(f)
floor(m)
floor(i)
ceil(f)
ceiling(m)
sqrt(f)
cbrt(f)
exp(g)
ln(f)
log(f)
log(2, abs(f) + 1)
log2(i)
log10(i)
floor(log10(1000 + i * 0))
degrees(f)
radians(f)
sin(f)
cos(f)
tan(g)
asin(g / 10)
acos(g / 10)
atan(f)
atan2(f, g)
pi()
isnan(odd)
isinf(odd)
isfinite(odd)
-- Comparisons and logic
i = j
i <> j
i < f
i <= m
m > 1.25
m >= 1.255
m = 0.1::double
f = 0.1
i > 2.5
odd > 1
odd = odd
s < t
s = 'abc'
kind = 'a'
kind < s
kind || 'x'
i = '7'
b = 'yes'
b > c
l = [1, 2, 3]
i is distinct from j
i is not distinct from j
i is null
s is not null
b is true
b is not false
not b
b and c
b or c
b and c or not b and i > 0
i between j and 10
d not between '2024-01-01' and '2024-02-29'
i in (1, 7, -7)
i not in (1, null)
i in (j, 7)
i in (2.0, 2.5)
f in (0.1, 2.5)
m in (1.25, 0.1)
s in ('abc', '')
d in ('2024-01-31', date '2024-02-29')
b in (true)
j in l
-- Choices
case when b then i when c then f else m end
case j when 0 then 'none' when 2 then 'two' end
case when b then d else '2024-01-01' end
case when b then d else ts end
case when b then l else [] end
if(b, s, t)
coalesce(i, j, 0)
coalesce(m, n, 0)
ifnull(s, 'none')
nullif(i, j)
nullif(i, f)
nullif(s, '')
greatest(i, j, 0)
greatest(odd, f)
greatest(s, t)
least(m, n)
least(odd, f)
least(d, e)
-- What is not taken does not fail
case when regexp_full_match(numeral, '[0-9]{1,5}') then cast(numeral as bigint) end
case when not regexp_full_match(numeral, '[0-9]{1,5}') then 0 else cast(numeral as bigint) + 1 end
case when big between -9 and 9 then big * 2 when big is null then cast('1' || j * 0 as bigint) end
case when i > 99999 then cast('x' as bigint) else 1 end
case when i > 99999 then 9223372036854775807 + 1 else 1 end
case when j between 1 and 12 then make_date(2024, j, 1) end
if(big between -9 and 9, abs(big) - 5, 0)
coalesce(i, 0, cast(s as bigint))
big between -9 and 9 and big * 2 > 0 => case when big between -9 and 9 then big * 2 > 0 when big is not null then false end
big not between -9 and 9 or big * 2 > 0 => case when big between -9 and 9 then big * 2 > 0 when big is not null then true end
-- Casts
cast(f as bigint)
cast(m as integer)
cast(b as integer)
cast(i as double)
cast(m as double)
cast(i as boolean)
cast(m as boolean)
cast(f as decimal(10, 2))
cast(m as decimal(10, 1))
cast(i as decimal)
cast(b as decimal(3, 1))
cast(i as text)
cast(f as text)
cast(odd as varchar)
cast(m as text)
cast(m * n as text)
cast(b as text)
cast(d as text)
cast(ts as text)
cast(utc as text)
cast(single as text)
cast(ts as date)
cast(utc as date)
cast(utc as timestamp)
d::timestamp
ts::timestamptz
cast(l as text[])
cast(l as double[])
try_cast(words as bigint[])
try_cast(odd as bigint)
try_cast(odd as decimal(10, 2))
try_cast(i as decimal(3, 1))
try_cast(m as decimal(3, 1))
try_cast(numeral as bigint)
try_cast(numeral as double)
try_cast(numeral as decimal(10, 2))
try_cast(numeral as boolean)
try_cast(stamp as date)
try_cast(rtrim(stamp) as timestamp)
try_cast(rtrim(stamp) as timestamptz)
timestamp '2024-01-31 10:00:00'
date(ts)
-- Text
s || t
s || i || d || b
concat(s, i, m, null)
concat_ws('-', s, t, i)
lower(s)
upper(s)
strip_accents(s)
length(s)
trim(s)
ltrim(s)
rtrim(s)
trim(s, t)
trim(leading 'a' from s)
rtrim(s, 'cx')
substr(s, 2)
substr(s, j)
substr(s, 2, 2)
substr(s, j, k)
substring(s from 0 for 3)
s[j]
left(s, j)
right(s, j)
repeat(s, j)
lpad(s, j, '0') => lpad(s, j::int, '0')
lpad(s, 9, 'xy')
rpad(s, 9, '.')
rpad(s, j, 'xy') => rpad(s, j::int, 'xy')
reverse(s)
replace(s, 'a', '$1')
replace(s, t, 'x')
replace(s, 'b', t)
translate(s, 'abca', 'xy')
contains(s, t)
starts_with(s, t)
ends_with(s, t)
s ^@ 'a'
strpos(s, t)
position('b' in s)
split_part(s, t, j)
split_part(s, ',', 2)
string_split(s, t)
string_split(s, ',')
e'a\tb' || $$it's$$
-- Patterns
s like 'a%'
s like '%c'
s like '%b%'
s like 'abc'
s like '%'
s like ''
s not like 'a_c'
s like '%.%_'
s like '%!%%' escape '!'
s like t
s like '%' || t || '%'
s like '%' || t || '!%' escape '!'
s ilike 'A%'
s not ilike '%É%'
s ilike t
regexp_matches(s, '\d')
regexp_matches(s, '^\w+$')
regexp_matches(s, '[\d\s]')
regexp_matches(s, '^A.*c', 'is')
regexp_full_match(s, 'a|abc')
s ~ 'b'
s !~ 'a.c'
s similar to 'a.*'
regexp_extract(s, '[0-9]+')
regexp_extract(s, '(a)(x)?', 2)
regexp_extract(s, '(A)(.)', 2, 'i')
regexp_extract_all(s, '[a-c]')
regexp_extract_all(s, '([a-c]),(.)', 2)
regexp_extract_all(s, '.\b')
regexp_matches(s, '[a&&b]')
upper('ﬁ' || s)
epoch_ms(ts + to_microseconds(i * 30))
regexp_replace(s, '[ab]', '$')
regexp_replace(s, '(a)(.)', '\2\1\\', 'g')
regexp_replace(s, '\s+', ' ', 'g')
regexp_replace(s, 'A', '', 'gi')
regexp_replace(s, 'a', '$1')
-- Dates
d < e
d < ts
d >= '2024-01-31'
ts > '2024-01-31 10:00'
utc > '2024-01-31 12:00:00+02:00'
utc = ts
nanos <= ts
millis > d
d <= date '2024-03-01' - interval 30 day
d < timestamp '2024-01-31 10:00:00'
d + j => d + j::int
1 + d
d - 1
d - e
ts - d
ts - d > interval 1 day
d + interval 1 month
d - interval 1 year
date '2024-01-31' + interval 1 month
d + interval (j) month
ts + interval (j) day
interval 90 minute + ts
ts - interval '1 month 2 days 3 hours'
ts + interval '1.5 days'
ts + '36 hours'::interval
d + j * interval 1 quarter
d - (interval 1 year - interval 2 week)
d + -interval 1 month
utc + interval 1 hour
millis + interval 1 second
date_add(d, interval 1 day)
d + to_years(j) + to_quarters(1) + to_months(j)
ts + to_weeks(j) + to_days(j) + to_hours(j) + to_minutes(j)
to_seconds(j) + to_milliseconds(j) - to_microseconds(j)
year(d)
year(utc)
quarter(d)
month(ts)
week(d)
day(d)
day(ts - e)
hour(ts)
hour(d)
hour(ts - e)
minute(ts)
minute(ts - e)
second(ts)
second(nanos)
millisecond(ts)
microsecond(ts)
decade(d)
dayofweek(d)
isodow(ts)
dayofyear(d)
isoyear(d)
yearweek(d)
extract(year from d)
extract(dow from ts)
extract(epoch from ts - e)
date_part('months', d)
epoch(ts)
epoch(d)
epoch_ms(ts)
epoch_ms(i)
to_timestamp(f)
dayname(d)
monthname(ts)
last_day(ts)
date_trunc('year', d)
date_trunc('quarter', ts)
date_trunc('month', utc)
date_trunc('week', ts)
date_trunc('day', ts)
date_trunc('hour', ts)
date_trunc('second', ts)
date_diff('year', d, e)
date_diff('quarter', d, e)
date_diff('month', d, ts)
date_diff('week', d, e)
date_diff('day', ts, e)
datediff('hour', d, ts)
date_diff('second', ts, e)
make_date(2024, abs(j) + 1, 28)
make_timestamp(2024, 2, 29, abs(j), 30, 1.5)
strftime(d, '%d.%m.%Y')
strftime(ts, '%y %-m %-d %b %B %a %A %j %-j %u %w %U %W %V %G %%')
strftime(ts, '%H %-H %I %-I %M %-M %S %-S %p %f %g')
strptime(strftime(ts, '%d/%m/%Y %H:%M:%S.%f'), '%d/%m/%Y %H:%M:%S.%f')
strptime(strftime(d, '%b %y'), '%b %y')
strptime(strftime(ts, '%Y%m%d %I %p'), '%Y%m%d %I %p')
strptime(strftime(ts, '%Y-%m-%d %H:%M') || '+02:00', '%Y-%m-%d %H:%M%z')
strptime(strftime(d, '%Y %j'), '%Y %j')
try_strptime(stamp, '%Y-%m-%d')
try_strptime(stamp, '%Y-%m-%d %H:%M:%S')
today() > d
current_date > d
now() > ts
current_timestamp > utc
-- Lists and records
[i, j, null]
list_value(s, 'x')
[l, l]
l[j]
list_extract(words, -1)
l[j:k]
l[2:]
list_slice(words, 1, 2)
len(l)
l || l
list_concat(l, [j])
list_contains(l, j)
contains(words, s)
list_has_any(l, [j, 3])
list_sort(l)
list_reverse(words)
list_sort(list_distinct(l))
list_min(l)
list_max(words)
list_max([odd, f])
list_sum(l)
list_sum([m, n])
list_avg(l)
array_to_string(l, ', ')
array_to_string(words, '')
rec.x + 1
rec.inner.y
(rec).X
rec['x']
"Unit Price" * `Unit Price` => "Unit Price" * "Unit Price"
item.sku => "item.sku"
-- What DuckDB computes
md5(s)
md5(upper(s) || 'it''s') || sha1(t)
s.trim().md5()
chr(abs(j) + 65) => chr(abs(j)::int + 65)
hash(i) % 10
i & 6 | ~j
printf('%05d %s', i, s)
format('{:.1f}', f * 2)
levenshtein(s, t) + 1
s glob 'a*'
s collate nocase = 'ABC'
strftime(d, '%c')
regexp_extract_all(s, 'a*')
regexp_matches(s, t || 'b')
date_trunc('century', d)
extract(century from d)
d + interval '1 day 02:00'
d + interval (j) decade
time_bucket(interval 1 month, d)
time_bucket(interval 15 minute, ts)
year(age(d, e)) * 12 + month(age(d, e))
cast(interval 1 month as text) || s
(ts - d) / 2
ts::time
hour(ts::time)
d + time '10:30'
utc at time zone 'Asia/Tokyo'
cast(ts at time zone 'Europe/Rome' as date)
try(cast(numeral as double))
case when json_valid(numeral) then json_type(numeral) end
json_object('a', i, 'b', to_json(l))
to_json(rec) -> 'inner' ->> 'y'
upper(to_json(rec) -> 'inner')
coalesce(to_json(l) -> 0, to_json(words) -> 0)
(to_json(rec) -> 'x')::bigint + 1
list_transform(l, x -> x * i) => list_transform(l, lambda x: x * i)
list_filter(words, lambda word: word <> t)
list_reduce(list_append(l, 1), (a, x) -> a + x) => list_reduce(list_append(l, 1), lambda a, x: a + x)
[x + j for x in l if x > 1]
l[1:3:2]
l < [2]
l::text
j = any(l)
(i, j) < (2, 1)
{'a': i, 'b': [s]}
struct_pack(i, z := s)
struct_insert(rec, z := t).z
map {'a': i, 'b': j}['b']
t::blob
octet_length(t::blob)
s::varchar(3)
f::numeric
map(['a'], [i])['a']
overlay(s placing t from 2)
