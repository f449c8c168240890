-- Each line is a query, answered as DuckDB does. Rows are compared in order where it ends in `-- ordered`.
select * from t
from t
select 1 + 1 as two, 'x' as x
select ID, T.v from T
select v + 1 as a, a * 2 as b from t where a > 11
select -v as v, v as w from t where v > 10
select * exclude (s) replace (v * 2 as v) rename (k as kk) from t
select u.*, t.s from t, u where t.k = u.k
select * from t join u on t.k = u.k
select * from (values (1, 'a'), (2.5, null)) v(a, b)
values (1 + 1, 'a'), (3, upper('b'))
with a as (select k, v from t), b(x) as (select k from a) select * from b join a on x = k
with t as (select k from t where k > 1) select * from (with t as (select k + 1 as k from t) from t)
select * from t join u using (k)
select * from t left join u using (k)
select * from t right join u using (k)
select *, t.k as tk, u.k as uk from t full join u using (k)
select k from t full join u using (k) full join (select 9 as k union all select 4) z using (k)
select * from t natural join u
select id, w from t cross join u
select id, w from t left join u on t.k = u.k and w > 5
select id, w from t left join u on t.k = u.k and v > 10
select id, w from t left join u on v < w
select id, w from t left join u on true
select id, w from t left join u on false
select id, w from t right join u on t.k = u.k and v > w
select id, w from t full join u on t.k = u.k and v > w
select id, w from t full join u on t.k = u.k or v = w
select id, w from t join u on t.k is not distinct from u.k
select id, w from t join u on t.k + 0.0 = u.k and t.k = u.k
select id, w from t left join u on t.k = u.k where w is null
select id, w from t left join u on t.k = u.k and w in (select v from t)
select * from t semi join u using (k)
select * from t anti join u on t.k = u.k and v > w
select a.id, b.id, w from t a, t b right join u on b.k = u.k where a.id < 3
select a.id, w from t a left join (t b join u on b.k = u.k) on a.id = b.id
select a.id, b.id from t a, t b, u where a.k = u.k and b.v = u.w
select k, count(*) as n, sum(v) as total from t group by k
select k % 2 as odd, max(s) as s from t group by odd
select k % 2 + 1 as x, avg(v) as m from t group by k % 2
select k, s, count(v) as n from t group by 1, 2
select k, 1 as one, sum(v) as v from t group by all having v > 10
select k + 1 as k, count(*) as n from t group by k having k > 1
select k from t group by k having sum(v) > 10 order by sum(v) desc, k -- ordered
select count(*) as n, sum(v) as x, n + 1 as m from t
select 1 as one from t having count(*) > 2
select 'a' as a, count(*) as n from t group by 1
select k, sum(v) / sum(sum(v)) over () as share, rank() over (order by count(*)) as r from t group by k
select id, sum(v) over w as a, lag(v) over (p order by id) as b from t window p as (partition by k), w as (order by v)
select id from t qualify row_number() over (partition by k order by v desc, id) = 1
select id, rank() over (order by v) as r, count(*) over () as n from t where id > 1 qualify r < 3
select id, -v as v from t qualify rank() over (order by v) = 1
select id, -v as v from t qualify v > 10 and count(*) over () > 0
select k, sum(v) as x from t group by k having count(*) > 1 qualify rank() over (order by x) = 1
select distinct k, s from t
select distinct on (k) k, id from t order by k, v desc, id -- ordered
select id, -v as v from t order by v, id -- ordered
select id, -v as v from t order by v + 1, id -- ordered
select s from t order by v desc nulls first, id limit 3 offset 1 -- ordered
select k, v from t order by all desc -- ordered
select k, id from t order by 1 desc, 2 offset 2 -- ordered
select id from t order by id fetch first 2 rows only -- ordered
select k from t union select k from u order by k -- ordered
select k, v from t union all select w, k from u
select k, v from t union all by name select w, k from u
select k from t intersect select k from u
select k from t except select k from u
select k from t intersect all select k from u
select k from t except all select k from u
select 7 as k union select k from t intersect select k from u
(select id from t order by id limit 2) union all (select w from u order by w limit 1) order by 1 desc limit 2 -- ordered
select id, (select max(w) from u) as m, (select w from u where w = 7) as x from t
select id from t where v > (select avg(v) from t)
select id, k in (select k from u) as a, k not in (select k from u where k > 0) as b from t
select id from t where k not in (select k from u)
select id from t where k in (select k from u union select 3)
select id from t where (k, v) in (select k, w from u)
select id, v in (select w from u where u.k = t.k) as a from t
select id, v > all (select w from u where u.k = t.k) as a, v < any (select w from u) as b from t
select id, k = all (select k from u where k = 1) as a, k <> all (select k from u) as b from t
select id, exists (select 1 from u where u.k = t.k) as a, exists (from u where w > 99) as b from t
select id from t where not exists (select * from u where u.k = t.k and w < v) or id = 1
select id, (select count(*) from u where u.k = t.k) as n, (select sum(w) + v from u where w < v) as x from t
select id, (select count(*) from u where u.k is not distinct from t.k having count(*) < 2) as n from t
select id, (select w from u where u.k = t.k order by w desc limit 1) as w from t
select id, (select distinct u.k from u where u.k = t.k) as x, (select v + 1) as y from t
select id, (select sum(w) from u where u.k = t.k group by u.k) as x from t
select id, (select sum(w) over () from u where u.k = t.k limit 1) as x from t
select id from t where exists (from u where u.k = t.k and exists (from t z where z.v = u.w and z.id <> t.id))
select k, (select count(*) from u where u.k = t.k) as n from t group by k having sum(v) > (select min(w) from u)
select sum((select max(w) from u where u.k = t.k)) as x from t
select (select max(w) from u) in (select v from t) as x
select id from t order by (select count(*) from u where w > v), id -- ordered
select null as a, id from t group by all order by a, id -- ordered
with c as (select id, id * 1.25 as a, id * 1.195 as b, id * 0.1 as f from t) select a::int as x, round(b, 2) as y, f + 0.2 = 0.3 as z, f from c
