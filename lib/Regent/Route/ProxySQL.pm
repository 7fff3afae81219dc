package Regent::Route::ProxySQL;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# ProxySQL, through its admin port, which speaks MySQL's protocol and SQLite's SQL. A hold sets the writer OFFLINE_SOFT:
# its transactions finish, and new ones wait in the proxy. Of the runtime table, only the members' rows in the two
# hostgroups are changed, and of those only the status, or which hostgroup they are in.

use parent 'Regent::Route::Proxy';

use List::Util qw(any first sum0);
use Regent::Server::Connection;
use Regent::Util::Async qw(background failure_of);
use Regent::Util::Error 'error_kind';

use constant { ON => 'ONLINE', OFF => 'OFFLINE_SOFT' };

sub kind         ($self) { return 'ProxySQL' }
sub writer_group ($self) { return $self->setting('proxysql_writer_hostgroup') }
sub reader_group ($self) { return $self->setting('proxysql_reader_hostgroup') // -1 }

# Gives { writers, readers }: their rows, each with `is_on`, and with `id` if it is a member's.
async sub look ($self) {
    my $rows = await $self->_ask('SELECT * FROM runtime_mysql_servers WHERE ' . $self->_in_groups('hostgroup_id'));
    my @rows = map { { columns => $_, id => $self->_id_of(@$_{qw(hostname port)}), is_on => $_->{status} ne OFF } }
        grep { $_->{status} ne 'OFFLINE_HARD' } @$rows;
    my %state = (
        writers => [grep { $_->{columns}{hostgroup_id} == $self->writer_group } @rows],
        readers => [grep { $_->{columns}{hostgroup_id} == $self->reader_group } @rows],
    );
    $self->_learn_whether_writer_reads(\%state);
    return \%state;
}

# That is the operator's choice, and it moves with the role.
sub _learn_whether_writer_reads ($self, $state) {
    my ($writer, @more) = grep { $_->{id} } $state->{writers}->@*;
    return if !$writer || @more || !$writer->{is_on} || $self->{stands_in};
    return $self->{writer_reads} = any { $_->{is_on} && $_->{id} eq $writer->{id} } $state->{readers}->@*;
}

sub fault_in ($self, $state, $arrangement) {
    my $id    = $arrangement->{writer} // return;
    my @open  = grep { $_->{is_on} } $state->{writers}->@*;
    my $other = first { $_->{id} ne $id } @open;
    return "sends writes to $other->{id}, and the primary is $id" if $other && $other->{id};
    return
        "sends writes to $other->{columns}{hostname}:$other->{columns}{port}, which the config does not know by that name."
        . ' Rename or delete that row in mysql_servers'
        if $other;
    return @open || $arrangement->{held} ? undef : "sends no writes to the primary, $id";
}

# No statement but the last opens a server, since another cluster's manager may load the table at any moment.
sub changes ($self, $state, $arrangement) {
    my ($writers, $readers) = map { [grep { $_->{id} } $state->{$_}->@*] } qw(writers readers);
    my $id      = $arrangement->{writer};
    my @formers = grep { $id && $_->{id} ne $id } @$writers;
    my %writes  = $id ? ($id => !$arrangement->{held}) : @$writers == 1
        && defined $arrangement->{held} ? ($writers->[0]{id} => 1) : ();
    my %reads = $self->reader_group < 0 ? () : $self->_wanted_reads($readers, \@formers, $arrangement);
    return (
        $self->_insertions($self->writer_group, $writers, $readers, keys %writes),
        $self->_insertions($self->reader_group, $readers, $writers, keys %reads),
        map({ 'DELETE FROM mysql_servers WHERE ' . _is_row($_->{columns}) } @formers),
        $self->_statuses($self->reader_group, $readers, %reads),
        $self->_statuses($self->writer_group, $writers, %writes),
    );
}

# A member that the operator has left out of the hostgroup stays out, unless all are.
sub _wanted_reads ($self, $rows, $formers, $arrangement) {
    my ($asked, $writer) = ($arrangement->{readers} // {}, $arrangement->{writer});
    my %reads = (map({ $_->{id} => $_->{is_on} } @$rows), map { $_->{id} => 0 } @$formers);
    $reads{$_} = $asked->{$_} for grep { exists $reads{$_} || !@$rows && $asked->{$_} } keys %$asked;
    return %reads if !$writer;

    my $is_alone = !any { $_ ne $writer && $reads{$_} } keys %reads;
    my $is_on    = !$arrangement->{held} && ($self->{writer_reads} || $is_alone);
    $self->{stands_in} = !$self->{writer_reads} && ($is_alone || any { $_->{id} eq $writer && $_->{is_on} } @$rows);
    $reads{$writer}    = $is_on if $is_on || exists $reads{$writer};
    return %reads;
}

# A new row has the settings of the server's own row in the other hostgroup, or else of another's in this one.
sub _insertions ($self, $group, $rows, $other_rows, @ids) {
    my %is_listed = map { $_->{id} => 1 } @$rows;
    my @statements;
    for my $id (sort grep { !$is_listed{$_} } @ids) {
        my $own    = first { $_->{id} eq $id } @$other_rows;
        my $config = $self->cluster->server($id)->config;
        my %columns =
              $own
            ? $own->{columns}->%*
            : (@$rows ? ($rows->[0]{columns}->%*, comment => '') : (), $config->%{qw(hostname port)});
        %columns = (%columns, hostgroup_id => $group, status => OFF);
        my @names = sort grep { /\A\w+\z/a && defined $columns{$_} } keys %columns;
        push @statements,
              'REPLACE INTO mysql_servers ('
            . join(', ', @names)
            . ') VALUES ('
            . join(', ', map { _quoted($_) } @columns{@names}) . ')';
    }
    return @statements;
}

sub _statuses ($self, $group, $rows, %is_wanted) {
    my @statements;
    for my $id (sort keys %is_wanted) {
        my @own = grep { $_->{id} eq $id } @$rows;
        next if !(@own ? any { $_->{is_on} xor $is_wanted{$id} } @own : $is_wanted{$id});
        my $config = $self->cluster->server($id)->config;
        my $names  = join ', ', map { _quoted($_) } _names_of($config);
        push @statements,
              'UPDATE mysql_servers SET status = '
            . _quoted($is_wanted{$id} ? ON : OFF)
            . " WHERE hostgroup_id = $group AND LOWER(hostname) IN ($names) AND port = "
            . int $config->{port};
    }
    return @statements;
}

# Its own monitor edits only the runtime table. A hold is not saved, so that a restart of the proxy ends it.
async sub apply ($self, $arrangement, @changes) {
    my @saving = $arrangement->{held} ? () : 'SAVE MYSQL SERVERS TO DISK';
    for my $statement ('SAVE MYSQL SERVERS FROM RUNTIME', @changes, 'LOAD MYSQL SERVERS TO RUNTIME', @saving) {
        await $self->in_time($self->_ask($statement));
    }
    return;
}

async sub sessions_on ($self, $id, $) {
    my $sql =
        'SELECT srv_host, srv_port, ConnUsed FROM stats_mysql_connection_pool WHERE ' . $self->_in_groups('hostgroup');
    my $pools = await $self->in_time($self->_ask($sql));
    return sum0 map { $_->{ConnUsed} } grep { $self->_id_of(@$_{qw(srv_host srv_port)}) eq $id } @$pools;
}

sub hang_up ($self) {
    return (delete $self->{connection} // return)->on_done(sub ($connection) {
        $connection->hang_up;
    });
}

sub _in_groups ($self, $column) { return sprintf '%s IN (%d, %d)', $column, $self->writer_group, $self->reader_group }

sub _names_of ($config) {
    return map { lc } grep { defined } @$config{qw(hostname ip repl_host)};
}

# '' for a stranger.
sub _id_of ($self, $host, $port) {
    my $is_named = sub ($config) {
        $config->{port} == $port && any { $_ eq lc $host } _names_of($config);
    };
    return ((first { $is_named->($_) } $self->cluster->config->servers->@*) // { id => '' })->{id};
}

sub _is_row ($columns) {
    return sprintf 'hostgroup_id = %d AND hostname = %s AND port = %d', $columns->{hostgroup_id},
        _quoted($columns->{hostname}), $columns->{port};
}

# The driver looks for placeholders by MySQL's rules, in which a backslash can hide a quote.
sub _quoted ($text) {
    return $text =~ /['\\?]/ ? q{CAST(X'} . unpack('H*', $text) . q{' AS TEXT)} : "'$text'";
}

# The connection may have ended with a restart of the proxy, which shows only when it is used. If it was Regent that
# hung up, this statement has been given up, and another connection may be in use by now.
async sub _ask ($self, $sql) {
    my $is_fresh = !$self->{connection};
    my $login    = $self->{connection} //= background($self->_log_in);
    my $query    = $login->without_cancel->then(sub ($connection) {
        $connection->query($sql);
    });
    my $error = await failure_of($query);
    return await $query
        if !$error || $is_fresh || error_kind($error) ne 'unreachable' || ($self->{connection} // 0) != $login;
    $self->hang_up;
    return await $self->_ask($sql);
}

# The driver's login blocks, so it is given an address that has just accepted a connection.
async sub _log_in ($self) {
    my $socket  = await $self->dial;
    my %account = (ip => $socket->peerhost, port => $socket->peerport, is_proxy => 1);
    close $socket;
    @account{qw(user password)} = map { $self->setting("proxysql_$_") } qw(user password);
    return await Regent::Server::Connection->establish(\%account);
}

1;
