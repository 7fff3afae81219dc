package Regent::Server::Rewinding;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# The statements that only a rewind needs, but for its commit. It has a connection of its own, since a table without a key is read whole.

use List::Util 'reduce';
use MIME::Base64 'encode_base64';

use Class::Tiny 'server';

my %IS_TEXT = map { $_ => 1 } qw(char varchar);

async sub query ($self, @statement) {
    my $connection = await $self->server->extra_connection('rewinder');
    return await $connection->query(@statement);
}

# The server rolls back whatever is open.
sub hang_up ($self) { return $self->server->drop_connection('rewinder') }

sub apply ($self, $events) { return $self->query('BINLOG ?', encode_base64($events, '')) }

# After that, MySQL expects to be told the next GTID.
async sub _describe_format ($self, $format) {
    await $self->apply($format);
    return $self->server->dialect->flavor eq 'mysql' && await $self->query(q{SET gtid_next = 'AUTOMATIC'});
}

# Gives runs_triggers and max_packet. A format description changes nothing, and needs the same privilege as rows do.
async sub rehearse ($self, $format) {
    $self->hang_up;
    await $self->_describe_format($format);
    my $triggers = await $self->query(q{SHOW GLOBAL VARIABLES LIKE 'slave\_run\_triggers\_for\_rbr'});
    my $packet   = await $self->query('SELECT @@max_allowed_packet AS size');
    return { runs_triggers => @$triggers && $triggers->[0]{Value} ne 'NO', max_packet => $packet->[0]{size} };
}

# The rewind is logged with whole rows, so that it can be inverted in its turn. read_only stays on.
async sub begin ($self, $format) {
    my $dialect = $self->server->dialect;
    await $self->server->change($dialect->unseal_sql) if !$dialect->seal_stops_applier;
    await $self->query('SET SESSION TRANSACTION READ WRITE');
    await $self->query(q{SET SESSION sql_log_bin = 1, binlog_format = 'ROW', binlog_row_image = 'FULL'}
            . q{ /*!80003 , binlog_row_value_options = '' */});
    await $self->_describe_format($format);
    return await $self->query('BEGIN');
}

# Gives { type, engine, columns, key, referred_by }, or nothing if the table is not there. `key` has the numbers of
# the primary key's columns; `referred_by` has InnoDB's flags of the foreign keys that refer to the table.
async sub describe ($self, $table) {
    my ($where, @names) = ('WHERE table_schema = ? AND table_name = ?', @$table{qw(schema name)});
    my $tables =
        await $self->query("SELECT table_type AS type, engine AS engine FROM information_schema.tables $where", @names);
    my $found   = $tables->[0] // return;
    my $columns = await $self->query(
        'SELECT column_name AS name, data_type AS base, column_type AS type, character_set_name AS charset,'
            . ' character_octet_length AS length, column_key AS role, extra AS extra'
            . " FROM information_schema.columns $where ORDER BY ordinal_position",
        @names
    );
    my @key = grep { $columns->[$_]{role} eq 'PRI' } 0 .. $#$columns;
    return { %$found, columns => $columns, key => \@key, referred_by => await $self->_referred_by(@names) };
}

# This list needs no privilege on the tables, and opens none. It spells names as files are named, so only their plain
# letters and digits are compared, which may find too much but never too little.
async sub _referred_by ($self, @names) {
    my $list = $self->server->dialect->foreign_keys_table;
    my $keys = $self->{cascading} //=
        await $self->query("SELECT ref_name AS name, type AS type FROM $list WHERE type & 15");
    my $plain = sub ($name) { lc $name =~ s/\@(?:[0-9a-f]{4}|..)|[^a-z0-9]//gair };
    my $own   = $plain->(join '', @names);
    return reduce { $a | $b } 0, map { 0 + $_->{type} } grep { $plain->($_->{name}) eq $own } @$keys;
}

# A comparison of one column with a literal from Regent::Node::Binlog::Literal. A row image leaves padding out.
sub equals ($self, $column, $literal) {
    my $name = $self->server->dialect->quote_name($column->{name});
    return "$name IS NULL"                                                  if !defined $literal;
    return "$name = RPAD($literal, " . int($column->{length}) . q{, x'00')} if $column->{base} eq 'binary';
    return "$name = _" . $column->{charset} =~ s/\W//gr . " $literal"       if $IS_TEXT{ $column->{base} };
    return "$name = $literal";
}

# The rows that meet any of the conditions, in groups by their key: { group => a digest of its rows }.
async sub digests ($self, $table, $key, $columns, @conditions) {
    my $dialect = $self->server->dialect;
    my $digest  = sub (@names) {
        my @parts = map { 'IFNULL(SHA2(CAST(' . $dialect->quote_name($_) . q{ AS BINARY), 256), '')} } @names;
        return q{SHA2(CONCAT_WS(',', } . join(', ', @parts) . '), 256)';
    };
    await $self->query(q{SET SESSION time_zone = '+00:00'});
    my $groups = await $self->query(
        sprintf
            'SELECT LEFT(%s, 4) AS name, COUNT(*) AS size, SUM(CAST(CONV(LEFT(%s, 15), 16, 10) AS UNSIGNED)) AS digest'
            . ' FROM %s WHERE %s GROUP BY 1',
        $digest->(@$key),
        $digest->(@$columns),
        join('.', map { $dialect->quote_name($_) } @$table{qw(schema name)}),
        join ' OR ',
        @conditions
    );
    return { map { $_->{name} => "$_->{size} $_->{digest}" } @$groups };
}

1;
