-- Each line is a query that both routes answer alike. `refused` has words of the refusal on DuckDB's route, `then` a next step.
-- Codes and money as text
select * from sales
select code, count(*) as n from sales group by code
select code, count(*) as n from sales group by 1
select code, sum(amount) as total from sales group by all
select count(distinct code) as n, count(distinct amount) as m, mode(zip) as z from sales
select id from sales where code = '007'
select id from sales where code in ('07', '9') or amount like '%,%'
select id, length(code) as n, code || 'x' as c, concat(1, amount) as a, code[1] as f from sales
select id, n from sales join codes using (code)
select id, n from sales join codes on sales.code = word
select * from (select id, zip from sales) full join (select n, zip from codes) using (zip)
select id from sales full join codes using (zip) order by zip, id -- refused: by its letters
select id, n from sales natural join codes
select id from sales where code in (select code from codes)
select id from sales where code = (select first(word) from codes)
select code from sales intersect select code from codes
select id, count(*) over (partition by code) as n from sales
select distinct on (code) id from sales order by id
-- By value
select sum(amount) as a, avg(fee) as f, sum(euros) as e, sum(code) as c from sales
select max(amount) as a, min(fee) as f, max(code) as c, median(euros) as e, count(amount) as n from sales
select max(zip) as z, min(zip) as y from sales
select quantile_disc(amount, 0.9) as a, quantile_cont(euros, 0.5) as e from sales
select percentile_cont(0.5) within group (order by amount) as a, percentile_disc(0.9) within group (order by code) as c from sales
select id, amount * fee as charge, -code as c, round(euros / 3, 1) as e, greatest(amount, euros) as g from sales
select id from sales where code = 7
select id from sales where code in (7, 9) and amount is not null
select id from sales where amount = -45
select id from sales where amount = 45 * 2
select id from sales where amount = id + 1
select id from sales where euros = length(k) + 2
select id from sales where amount > '80'
select id from sales where zip > '9'
select id from sales where zip < code
select id from sales where amount between 7 and euros
select id, n from sales join codes on amount = n
select id from sales where amount in (select n from codes)
select id from sales where (id + 1, amount) in (select n, n from codes)
select id from sales where amount > all (select code from codes)
select id from sales where amount = (select max(amount) from sales)
select id, case amount when 90 then 'x' end as c from sales
select id, coalesce(amount, 0) as a, case when k = 'a' then fee else 0 end as f, if(id > 1, euros, 1) as e from sales
select id, code::int as c, amount::decimal(10, 2) as a, try_cast(euros as double) as e from sales
select id, left('abcdefghijkl', code) as s from sales
select id, sum(amount) over (order by id) as a, lag(amount) over (order by id) + 1 as b from sales
select id, lag(amount, 1, 0) over (order by id) as a from sales
select id, count(*) over (order by amount range 60 preceding) as n from sales
select k, sum(amount) as amount from sales group by k having amount > 50 order by amount -- ordered
with totals as (select k, sum(amount) as amount from sales group by k) select * from totals
with copied(a) as (select amount from sales) select max(a) as a from copied
select max(amount) as a from (select * from sales)
select sum(x) as x from (select code as x from sales union all select code from codes)
select sales.code, codes.code + 1 as next from sales, codes
select id from sales where exists (select * from codes where code > 8) and code = '007'
-- In order
select id from sales order by amount desc, id -- ordered
select id from sales order by code, id desc -- ordered
select id, rank() over (order by fee) as r, arg_max(id, euros) over () as a from sales
select list(id order by euros) as l, arg_max(code, amount) as c from sales
select zip, id from sales order by zip desc, id -- ordered
select zip, count(*) as n from sales group by zip order by 1 -- ordered
select id from (select id, amount as a from sales) order by a, id -- ordered
select id, k as amount from sales order by amount, id -- ordered
select id from sales order by (select max(n) from codes where n < amount), id -- ordered
select amount from sales order by 1 -- refused: by its letters
select * from sales order by 5 -- refused: by its letters
select amount, id from sales order by all -- refused: by its letters
select string_agg(code order by code) as s from sales -- refused: by its letters
select zip from sales union all select zip from codes where n = 2 order by zip -- refused: by its letters
-- Text that an expression has made is plain
select max(coalesce(amount, '$0')) as a from sales -- refused: write it as a plain one
select max(coalesce(amount, 'none')) as a from sales
select max(coalesce(code, zip)) as c from sales
select min(nullif(amount, '$90')) as a from sales -- refused: cast it
select max(case when id > 1 then code end) as c from sales
select max(case when id > 1 then code else 'x' end) as c from sales
select max(code::text) as c from sales
select id from sales order by coalesce(amount, ''), id -- ordered
select max(x) as x from (select code as x from sales union all select k from sales where false)
select max(x) as x from (select code as x from sales union all select '8')
select list(code order by id) as l, [first(zip)] as z from sales
-- A choice among such columns, and an item of a list of them, are read by value
select max(coalesce(amount, zip)) as a, sum(case when id > 2 then code else zip end) as c from sales
select id from sales order by coalesce(code, zip), id -- ordered
select max(x) as x from (select list(amount order by id)[1] as x from sales group by k)
select id, [code, zip][2] + 1 as z from sales
select k, list(amount order by id) as l from sales group by k order by k -- then derive: {x: "l[1] + 1"}
select coalesce(code, zip) as c from sales -- then sort: c
-- Both as text and by value
select count(*) as n from sales where code = '007' and code > 1 group by k -- refused: cast it
select count(*) as n from sales where code in ('007') and code + 1 > 1 -- refused: cast it
select count(*) as n from sales where code > 1 group by code -- refused: cast it
select count(distinct code) as n, sum(code) as s from sales -- refused: cast it
select count(*) as n from (select distinct code from sales) where code > 1 -- refused: cast it
select count(*) as n from (select distinct * from (select code from sales)) where code > 1 -- refused: cast it
select sum(code) as s from (select code from sales union select code from codes) -- refused: cast it
select sum(code) as s from sales join codes using (code) -- refused: cast it
select sum(code) over (partition by code) as s from sales -- refused: cast it
select id from sales where code like '0%' and code = 7 -- refused: cast it
select id from sales where code in (select word from codes) and code < 9 -- refused: cast it
select zip, max(zip) over () as most from sales -- refused: cast it
select (select first(code) from sales) as c from sales where code > 1 -- refused: cast it
select nullif(amount, '$90') as a from sales -- then aggregate: {most: max(a)}
select nullif(code, 7) as c from sales -- refused: cast it
select count(*) as n from sales group by code order by code -- refused: by its letters
select count(*) as n from sales group by price -- both refuse: two codes
select distinct * from sales -- both refuse: two codes
select k, max(price) as p from sales where price = 2.4 group by all
select max(word) as w from codes -- both refuse: alphabetical
-- A result keeps its reading
select id, amount from sales -- then sort: [amount, id]
select * from sales -- then sort: [code, id]
select sales.code, id from sales join codes on id = n -- then derive: {x: code + 1}
select code from sales union all select code from codes -- then aggregate: {x: max(code)}
select k, first(amount) as a from sales group by k -- then sort: a
select (select first(amount) from sales) as a -- then derive: {x: a + 1}
select coalesce(amount, '$0') as a from sales -- then sort: a
-- Ordered categories
select band, id from bands order by band desc, id -- ordered
select max(band) as b, min(size) as s, arg_max(id, band) as i, mode(band) as m from bands
select id, rank() over (order by band) as r, lag(band) over (order by id) as b from bands
select a.id, b.id as other from bands a, bands b where a.band < b.band
select id from bands where band = 'mid' or band in ('high', 'other') or band like 'l%w'
select id from bands where band = (select max(band) from bands)
select id, coalesce(band, 'low') as b, nullif(band, 'low') as n, upper(band) as u from bands
select id, coalesce(band, 'none') as b, coalesce(band, size) as s, case when id > 1 then band end as c from bands
select id from bands order by case when id > 1 then band else 'low' end, id -- ordered
select id from bands order by band::text, id -- ordered
select band from bands union select band from bands order by 1 -- ordered
select band from bands union select size from bands order by 1 -- ordered
select id from bands where band >= 'mid' -- refused: by its letters
select count(*) as n from bands having max(band) > 'mid' -- refused: by its letters
select greatest(band, 'mid') as b from bands -- refused: by its letters
select id from bands order by coalesce(band, 'low') -- refused: by its letters
select id from bands order by case when id > 1 then band end -- refused: by its letters
select id from bands where band < size -- both refuse: by its letters
select id, band, lead(band, 1, 'none') over (order by id) as l, list_sort([band, 'mid']) as s from bands
select id from bands order by nullif(size, band), id -- ordered
select list_sort(list(band)) as l, list(size order by id)[1] as s from bands
select coalesce(band, 'none') as b, count(*) as n from bands group by band order by band -- ordered
select max(band, 2) as b, arg_max(size, id, 2) as s, quantile_disc(band, [0.5]) as q from bands
-- Nulls within lists and records
select id from sales order by [code, k], id -- ordered
select id from sales order by case when id > 1 then {'a': zip} end desc, id -- ordered
select id, rank() over (order by [k, zip] desc) as r, list(id order by [zip], id) over () as l from sales
-- Zones and nanoseconds
select id, rome, nanos, zoned, round_wait from typed
select * exclude (wait, clock) from typed
select rome::date as d, hour(rome) as h, date_trunc('day', rome) as t, rome + interval 1 day as later, rome::text as s from typed
select id from typed where rome >= '2024-03-31' or rome < date '2024-03-30' + interval 2 hour
select max(rome) - min(rome) as span, median(rome) as m from typed
select max(zoned) as z, min(nanos) as n, count(distinct zoned) as c, max(round_wait) as w from typed
select id from typed order by zoned, id -- ordered
select a.id, b.id as other from typed a join typed b on a.nanos > b.nanos and a.zoned >= b.zoned
select id, coalesce(zoned, rome) as z, lag(zoned) over (order by id) as l, [zoned] as zs from typed
select zoned::date as d, hour(zoned) as h, year(nanos) as y from typed
select id from typed where nanos > '1970-01-01 00:00:00.00000145' or nanos in ('1969-12-31 23:59:59.9999985')
select id from typed where zoned = '1970-01-01 01:00:00.0000014'
select id from typed where nanos = timestamp '1970-01-01 00:00:00.000001'
select nanos::timestamp as n from typed
select nanos::text as n, zoned::text as z from typed
select nanos + interval 1 day as n from typed
select zoned + interval 1 day as z from typed
select zoned - rome as z from typed
select nanos - timestamp '1970-01-01' as z from typed
select median(nanos) as n, median(zoned) as z from typed
select microsecond(nanos) as n, epoch_ms(nanos) as e, date_trunc('second', nanos) as s from typed
select nanos, nanos + interval 1 day as n from typed -- refused: nanoseconds
select zoned, year(zoned) as y, zoned::date as d from typed
select wait from typed -- refused: nanoseconds
select [wait] as w from (select * from typed) -- refused: nanoseconds
select count(distinct clock) as n from typed -- refused: nanoseconds
select count(*) as n from (select * from typed)
-- Decimals
select median(m) as a, median(m * id) as b, median(m * 3) as c, median(m * m) as d, median(m + id) as e from typed
select quantile_cont(m, 0.3) as a, quantile_cont(m * id, 0.3) as b, quantile_cont(m * 1.5, 0.1) as c from typed
select median(m::decimal(30, 2)) as a, median(-m - 1) as b, median(round(m * 3, 2)) as c, median(id * -0.25) as d from typed
select median(x) as a, median(y) as b from (select m * 3 as x, m * id as y from typed)
select median(x) as a from (select sum(m) as x from typed group by id)
select id, median(m * 3) over (order by id) as a, median(m * id) over (partition by id % 3) as b from typed
select quantile_cont(m * 3, [0.3, 0.5]) as a, mad(m * 3) as b from typed
select median(m * 10000000000000001) as a from typed
select avg(m) as a, sum(m * id) as s, sum(m) / 3 as t, stddev(m) as d, product(m) as p from typed
select round(m, 1) as a, round(m * id) as b, m::int as c, (m * id)::decimal(5, 1) as d, trunc(m, 1) as e, m % 0.3 as f, m // 0.3 as g from typed
select id * 0.1 as a, m * 0.1 as b, coalesce(m, 0.125) as c from typed
select id * 0.1 as a from (select id, m from typed)
select id * 0.1 as a, id::decimal(5, 1) as b from sales
select id, a + 0.2 = 0.3 as is_exact, m from (select id, m, id * 0.1 as a from typed)
select id * 1.005 as a, round(a, 2) as b, m from typed
select sum(a) = 2.1 as is_exact, sum(a) as a, sum(m) as m from (select id * 0.1 as a, m from typed)
select a * m as b from (select id * 0.1 as a, m from typed)
select a + 0.2 = 0.3 as is_exact, a from (values (0.1)) given(a)
select [id * 0.5] as a, [m * 0.5] as b, 0.5::decimal(3, 1) as c, round(id * 1.005, 2) as d from typed
select id * 0.5 as a from typed union all select m from typed
select id * 0.5 as a, count(*) as n from typed where id * 0.5 > '1.5' group by id * 0.5
select id * 0.5 as a, id * 1.5 as b, first(m) as m from typed group by id * 0.5, id * 1.5
select id, median(m) over (order by id rows 1 preceding) as a, quantile_cont(m, 0.3) over () as b from typed
select median(distinct m) as a, median(m) filter (where id > 2) as b, percentile_cont(0.3) within group (order by m * 3) as c from typed
