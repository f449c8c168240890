"""The queries by which PostgreSQL's catalog is asked about a table."""

from pipecfg.databases.column_types import UNTYPED_COMMENT

RELATION = """
    select relkind as kind, relhasrules as has_rules, relnatts as used_columns,
        row_security_active(oid) as hides_rows,
        relkind = 'r' and exists (select from pg_inherits where inhparent = oid) as has_heirs
    from pg_class where oid = %s::regclass
"""
# The size of a table that can be read by ranges of pages, and whether it keeps long values outside them.
PAGES = """
    select pg_relation_size(oid) / current_setting('block_size')::int as pages,
        coalesce(pg_relation_size(nullif(reltoastrelid, 0)), 0) > 0 as has_long_values
    from pg_class
    where oid = %s::regclass and relkind = 'r' and not relhassubclass and has_table_privilege(oid, 'select')
        and current_setting('server_version_num')::int >= 140000 and current_setting('enable_tidscan')::bool
        and relam = (select oid from pg_am where amname = 'heap')
"""
# Each column, with the type that is beneath its domains. One is `untyped` only if this role could alter it.
COLUMNS = f"""
    with recursive typed as (
        select attnum, attname, atttypid as type, atttypmod as size, attcollation,
            atthasdef or attidentity <> '' as has_default, attgenerated <> '' as generated,
            coalesce(atttypid = 'text'::regtype and col_description(attrelid, attnum) = '{UNTYPED_COMMENT}', false)
            and (select pg_has_role(relowner, 'usage') from pg_class where oid = attrelid)
            and not exists (
                select from pg_depend where refobjid = attrelid and refobjsubid = attnum
                    and classid <> 'pg_class'::regclass) as untyped
        from pg_attribute where attrelid = %s::regclass and attnum > 0 and not attisdropped
        union all
        select attnum, attname, typbasetype, typtypmod, attcollation, has_default or typdefault is not null, generated,
            untyped
        from typed join pg_type on oid = type where typtype = 'd')
    select attname as name, typname as base, format_type(type, size) as type, has_default, generated, untyped,
        nullif(attcollation, 0)::regcollation::text as collation
    from typed join pg_type on oid = type where typtype <> 'd' order by attnum
"""
# Foreign keys that change their rows when one is deleted from the table, its partitions, or a view's tables.
CASCADES = """
    with recursive reached(id) as (
        select %s::regclass::oid
        union
        select part from reached, lateral (
            select relid::oid from pg_partition_tree(id)
            union all
            select refobjid from pg_rewrite join pg_depend on classid = 'pg_rewrite'::regclass and objid = oid
            where ev_class = id and refclassid = 'pg_class'::regclass) as parts(part))
    select conrelid::regclass::text as child, conrelid in (table reached) as is_own
    from pg_constraint where confrelid in (table reached) and confdeltype in ('c', 'n', 'd') order by 1
"""
# The tables whose names differ from these at most in letter case.
NAMESAKES = """
    select nspname, relname from pg_class join pg_namespace on pg_namespace.oid = relnamespace
    where relkind in ('r', 'p', 'v', 'm', 'f') and lower(relname) = lower(%s)
        and coalesce(lower(nspname) = lower(%s), pg_table_is_visible(pg_class.oid))
    order by 1, 2
"""
# What has rows in a schema, or without one on the search path. A partition's rows are those of its parent.
TABLES = """
    select relname as name, relkind in ('r', 'p') and not relispartition as is_table
    from pg_class join pg_namespace on pg_namespace.oid = relnamespace
    where relkind in ('r', 'p', 'v', 'm', 'f') and nspname <> 'pg_catalog'
        and case when %s::text is null then pg_table_is_visible(pg_class.oid) else nspname = %s end
"""
# The rising sequences that fill integer columns.
SEQUENCES = """
    select attname, seqrelid::regclass::text as sequence, seqmax,
        has_column_privilege(attrelid, attnum, 'select')
        and has_sequence_privilege(seqrelid, 'select') and has_sequence_privilege(seqrelid, 'update') as may_move
    from pg_attribute join pg_sequence on seqincrement > 0 and seqrelid in (
        select pg_get_serial_sequence(attrelid::regclass::text, attname)::regclass::oid
        union all
        select refobjid from pg_attrdef join pg_depend on classid = 'pg_attrdef'::regclass and objid = oid
        where adrelid = attrelid and adnum = attnum and refclassid = 'pg_class'::regclass)
    where attrelid = %s::regclass and not attisdropped and (atthasdef or attidentity <> '')
        and atttypid = any('{int2,int4,int8}'::regtype[])
"""
# Whether `create table (like …)` would copy all that there is to the table.
IS_BARE = """
    select relkind = 'r' and relpersistence = 'p' and reltablespace = 0 and reloptions is null and relacl is null
        and not (relispartition or relrowsecurity) and pg_get_userbyid(relowner) = current_user
        and obj_description(oid, 'pg_class') is null
        and not exists (select from pg_inherits where inhrelid = oid)
        and not exists (select from pg_attribute where attrelid = oid and attacl is not null)
        and not exists (select from pg_depend where refobjid in (oid, reltype) and deptype <> 'i')
    from pg_class where oid = %s::regclass
"""
# The table that a view shows, if it shows just one, or else the relation itself.
REAL_TABLE = """
    with recursive reached(id) as (
        select %s::regclass::oid
        union
        select refobjid from reached, pg_rewrite join pg_depend on classid = 'pg_rewrite'::regclass and objid = oid
        where ev_class = id and ev_type = '1' and refclassid = 'pg_class'::regclass)
    select case when count(*) = 1 then min(oid) else %s::regclass::oid end::text
    from pg_class where oid in (table reached) and relkind in ('r', 'p', 'f')
"""
MAY_CREATE = "select has_schema_privilege(oid, 'create') from pg_namespace where nspname = %s"
MAY_USE = "select bool_and(has_table_privilege(%s, word)) from unnest('{select,insert,update,delete}'::text[]) as word"
# It changes when the server starts or recovers from a crash, after which a lost transaction's number may be used again.
EPOCH = """concat(extract(epoch from pg_postmaster_start_time()), '/',
    extract(epoch from pg_stat_get_bgwriter_stat_reset_time()))"""
