package Regent::Server::Reading;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# What Regent reads from a server, as plain data. Nothing here changes anything.

use parent 'Regent::Server::Session';

use File::Basename 'dirname';
use List::Util qw(any first);
use Regent::Node::Probe;
use Regent::Node::ReadOnly 'means_read_only';
use Regent::Position::File qw(file_number next_file position);
use Regent::Server::Dialect;
use Regent::Server::Privileges 'missing_from';
use Regent::Util::Async qw(background delay failure_of now readable within);
use Regent::Util::Error qw(error_code error_kind fail);
use Socket              qw(SOCK_DGRAM getaddrinfo);

use constant { LOCK_WAIT_TIMEOUT => 1205, GRANT_SECONDS => 5 };

async sub probe ($self, $seconds) {
    my $probe = Regent::Node::Probe->new($self->config->@{qw(ip port)});
    await Future->wait_any(readable($probe->handle), delay($seconds)) if $probe->handle;
    $self->{hung_up_at} = now                                         if $probe->result->{answer} eq 'silent';
    return $probe->result;
}

# When a probe last gave up on it.
sub hung_up_at ($self) { return $self->{hung_up_at} }

# Whether the server is on the manager's host. Connecting a datagram socket sends nothing.
sub is_local ($self) {
    my $ip = $self->config->{ip};
    return 1 if $ip =~ /\A127\./;
    my (undef, $address) = getaddrinfo($ip, 9, { socktype => SOCK_DGRAM });
    my $socket;
    return 0 if !$address || !socket($socket, $address->{family}, SOCK_DGRAM, 0) || !connect $socket, $address->{addr};
    return substr(getsockname $socket, 4) eq substr getpeername($socket), 4;
}

# Ordinarily the channels are read first, so that the binlog and the GTIDs hold at least what those show as applied.
# With `quick`, all is read at once, and settings are those last read on this connection: the server cannot have
# restarted since.
async sub observe ($self, %options) {
    await $self->read_settings                     if !$options{quick} || !$self->{settings};
    return await $self->_observe_at_once(%options) if $options{quick};
    my $channels = await $self->channels(extras => 1);
    my $binlog   = await $self->_binlog_within($options{binlog_patience});
    my $standing = await $self->_standing;
    my $beat     = $self->config->{heartbeat_table} ? await $self->_heartbeat : undef;
    return { $self->{settings}->%*, %$binlog, %$standing, channels => $channels, heartbeat => $beat };
}

async sub _observe_at_once ($self, %options) {
    my $settings = $self->{settings};
    my ($channels, $binlog, $standing) = await Future->needs_all(
        $self->channels(extras => $options{heartbeats}),
        $self->_binlog_within($options{binlog_patience}),
        $self->_standing(beside => 1)
    );
    return { %$settings, %$binlog, %$standing, channels => $channels };
}

# All but the channels, for a server that stands still. See rows_beside.
async sub observe_beside ($self) {
    await $self->read_settings if !$self->{settings};
    my $settings = $self->{settings};
    my ($binlog, $standing) = await Future->needs_all($self->_binlog, $self->_standing(beside => 1));
    return { %$settings, %$binlog, %$standing };
}

async sub is_writable ($self) {
    return !means_read_only((await $self->rows('SELECT @@global.read_only AS closed'))->[0]{closed});
}

async sub progress ($self) {
    my ($binlog, $standing) = await Future->needs_all($self->_binlog, $self->_standing);
    return { %$binlog, %$standing };
}

async sub _binlog ($self) {
    my $status  = (await $self->rows_that_may_stall($self->dialect->binlog_sql))->[0] // {};
    my @filters = grep { length $status->{$_} } qw(Binlog_Do_DB Binlog_Ignore_DB);
    return {
        binlog         => position(@$status{qw(File Position)}),
        binlog_filters => join ' ',
        map { "$_=$status->{$_}" } @filters
    };
}

# A full disk blocks the reading of the position, and so do MariaDB's commits while they wait for an acker.
async sub _binlog_within ($self, $seconds) {
    return await $self->_binlog if !$seconds;
    my $blocked = { binlog => undef, binlog_filters => '', is_blocked => 1 };
    return $blocked if $self->busy_for > $seconds;
    my $binlog = eval { await within($seconds, $self->_binlog, 'no answer') };
    die $@ if !$binlog && error_kind($@) ne 'timeout';
    return $binlog // $blocked;
}

async sub _standing ($self, %options) {
    my $sql = $self->dialect->progress_sql;
    my $row = (await($options{beside} ? $self->rows_beside(side => $sql) : $self->rows($sql)))->[0];
    return {
        read_only    => means_read_only($row->{read_only}),
        sealed       => 0 + $row->{sealed},
        offline      => 0 + ($row->{offline} // 0),
        gtids_purged => ($row->{purged} // '') =~ s/\s+//gr,
        gtids        => $row->{gtids} =~ s/\s+//gr,
        gtid_applied => $row->{applied},
    };
}

async sub current_gtids ($self) { return (await $self->_standing)->{gtids} }

async sub channels ($self, %options) {
    my $rows     = await $self->rows($self->dialect->channels_sql);
    my @channels = map { $self->dialect->channel($_) } grep { length($_->{Master_Host} // $_->{Source_Host}) } @$rows;
    $self->{channel_count} = @channels;
    if (@channels && $options{extras} && $self->dialect->can('channel_extras_sql')) {
        my $extras = await $self->rows($self->dialect->channel_extras_sql)->else_done([]);
        $self->{extras} = { map { $_->{name} => $_ } @$extras };
    }
    for my $channel (@channels) {
        my $extra = $self->{extras}{ $channel->{name} } or next;
        $self->dialect->add_extras($channel, $extra);
    }
    return \@channels;
}

async sub channel ($self, $name) {
    my $channels = await within(10, $self->channels, $self->id . ' did not answer');
    return (first { $_->{name} eq $name } @$channels) // fail(refused => $self->id . ' is no longer a replica');
}

# What keeps a replica from applying anything now, if something does. That nothing does is believed for $age.
async sub obstacle ($self, $age = 0) {
    return '' if $age && now < ($self->{unobstructed_at} // -$age) + $age;
    my $obstacle = await $self->_find_obstacle;
    $self->{unobstructed_at} = $obstacle ? undef : now;
    return $obstacle;
}

async sub _find_obstacle ($self) {
    my $dialect = $self->dialect;
    my $trial =
        $dialect->can('try_write_lock_sql') && background(failure_of($self->rows($dialect->try_write_lock_sql)));
    my $found = (await $self->rows_beside(side => $dialect->obstacle_sql)->else_done([]))->[0] // {};
    return "session $found->{holder} holds the global read lock or the backup lock" if $found->{holder};
    return 'its applier is ' . lcfirst $found->{state}                              if $found->{state};
    my $error = $trial && await $trial;
    return $error
        && error_code($error) == LOCK_WAIT_TIMEOUT ? 'a session holds the global read lock, as a backup does' : '';
}

# An applier that waits for a row lock shows only among InnoDB's transactions, which are too costly to list each round.
async sub row_lock_obstacle ($self) {
    my $waiting = await $self->rows($self->dialect->row_lock_wait_sql)->else_done([]);
    return @$waiting ? 'its applier is waiting for a row lock' : '';
}

# Those that Regent's account should have here, and has not; see Regent::Server::Privileges. That none is
# missing is believed for $age.
async sub missing_privileges ($self, $age = GRANT_SECONDS) {
    my $known = $self->{grants};
    $age = GRANT_SECONDS if $known && $known->{missing}->@*;
    return $known->{missing} if $known && $known->{session} == $self->control_id && now < $known->{at} + $age;
    my @grants  = map { values %$_ } (await $self->rows('SHOW GRANTS'))->@*;
    my @missing = missing_from($self->dialect, @grants);
    my $account = @missing && await $self->_account;
    $_->{account}   = $account for @missing;
    $self->{grants} = { session => $self->control_id, at => now, missing => \@missing };
    return \@missing;
}

# The account, as GRANT wants it.
async sub _account ($self) {
    my ($user, $host) = (await $self->rows('SELECT CURRENT_USER() AS name'))->[0]{name} =~ /\A(.*)\@(.*)\z/s;
    return join '@', map { $self->dialect->quote_name($_) } $user, $host;
}

# True when the applier has read the whole relay log and no worker is executing anything.
async sub applier_is_idle ($self, $channel) {
    return 0 if !$channel->{read_all};
    my $threads = await $self->replication_threads($channel);
    my @busy    = grep {
        $_->{kind} eq 'worker'
            && ($_->{state} // '') !~ /\AWaiting for (?:an event from Coordinator|work from SQL thread)/i
    } @$threads;
    return @$threads && !@busy;
}

sub replication_threads ($self, $channel) {
    my @statement = $self->dialect->replication_threads_sql($channel);
    return ($self->is_locked ? $self->side_rows(@statement) : $self->rows(@statement))->else_done([]);
}

# Over the side connection: it is asked for when the server stalls.
sub sessions ($self) {
    return $self->side_rows($self->dialect->sessions_sql . ' WHERE ' . $self->dialect->client_condition);
}

# What clients are doing, as far as the server keeps track: see Regent::Decide::Switch::blockers.
async sub activity ($self) {
    my $dialect  = $self->dialect;
    my %is_own   = map { $_ => 1 } $self->own_ids;
    my $sessions = await $self->rows($dialect->sessions_sql . ' WHERE ' . $dialect->client_condition);
    my $open     = await $self->rows($dialect->transactions_sql);
    my %activity =
        (sessions => [grep { !$is_own{ $_->{id} } } @$sessions], transactions => { map { $_->{id} => $_ } @$open });
    for my $sql ($dialect->write_locks_sql) {
        $activity{locks}{ $_->{id} } = $_->{name} for (await $self->rows($sql)->else_done([]))->@*;
    }
    my $history = await $self->rows($dialect->statements_sql)->else_done([]);
    push $activity{statements}{ $_->{id} }->@*, $_->{statement} for @$history;
    return { %activity, locked_tables => $activity{locks} ? [] : await $self->_locked_tables };
}

# Without lock instrumentation, MariaDB shows a table lock only to a statement that runs into it.
async sub _locked_tables ($self) {
    return [] if !$self->dialect->can('try_table_sql');
    my $in_use = await $self->rows('SHOW OPEN TABLES WHERE In_use > 0');
    my @locked;
    for my $table (@$in_use) {
        my $error = await failure_of($self->rows($self->dialect->try_table_sql(@$table{qw(Database Table)})));
        push @locked, "$table->{Database}.$table->{Table}" if $error && error_code($error) == LOCK_WAIT_TIMEOUT;
    }
    return \@locked;
}

sub enabled_events ($self) {
    return $self->rows(
        q{SELECT event_schema AS db, event_name AS name FROM information_schema.events WHERE status = 'ENABLED' ORDER BY 1, 2}
    );
}

async
    sub has_events ($self) { return scalar((await $self->rows('SELECT 1 FROM information_schema.events LIMIT 1'))->@*) }

async sub nontransactional_tables ($self) {
    my $tables = await $self->rows(
        q{SELECT CONCAT(table_schema, '.', table_name) AS name FROM information_schema.tables WHERE engine IN ('MyISAM', 'Aria')}
            . q{ AND table_schema NOT IN ('mysql', 'sys', 'information_schema', 'performance_schema') LIMIT 3});
    return [map { $_->{name} } @$tables];
}

# The time in the newest row of a pt-heartbeat table. Only differences between servers are used, so its zone does not matter.
async sub _heartbeat ($self) {
    my $table = join '.', map { $self->dialect->quote_name($_) } split /\./, $self->config->{heartbeat_table};
    my $rows  = await $self->rows("SELECT TIMESTAMPDIFF(MICROSECOND, '2000-01-01', MAX(ts)) / 1e6 AS beat FROM $table")
        ->else_done([]);
    return $rows->[0]{beat};
}

async sub newest_session ($self) {
    return (await $self->rows('SELECT MAX(id) AS id FROM information_schema.processlist'))->[0]{id};
}

async sub semisync_clients ($self) {
    my $status = await within(10, $self->rows(q{SHOW GLOBAL STATUS LIKE 'Rpl\_semi\_sync\_%\_clients'}),
        $self->id . ' did not answer');
    return @$status ? 0 + $status->[0]{Value} : 0;
}

# The server ids of the replicas that are connected. MariaDB wants a privilege for this that Regent does not ask for.
async sub replica_ids ($self) {
    return [map { $_->{Server_id} // $_->{Server_Id} } (await $self->rows($self->dialect->replicas_sql))->@*];
}

# What it knows of its replicas' addresses: the hosts of the `readers` of its binlog, and those that it has `listed`.
async sub replica_hints ($self) {
    my $readers =
        await $self->rows(q{SELECT host AS host FROM information_schema.processlist WHERE command LIKE 'Binlog Dump%'});
    my $listed = await $self->rows($self->dialect->replicas_sql)->else_done(undef);
    my $advice = !$listed
        && 'To let Regent see their ports, run there: GRANT '
        . $self->dialect->listing_privilege
        . ' ON *.* TO '
        . await $self->_account;
    return {
        readers        => [map { $_->{host} =~ s/:\d+\z//ar } @$readers],
        listed         => [map { { host => $_->{Host}, port => $_->{Port} } } ($listed // [])->@*],
        listing_advice => $advice || undef,
    };
}

# The port from which the server sees this manager connect.
async sub client_port ($self) {
    my $own = await $self->rows('SELECT host AS host FROM information_schema.processlist WHERE id = CONNECTION_ID()');
    return ($own->[0]{host} =~ /:(\d+)\z/a)[0];
}

# Whether a binlog file ends as a clean shutdown or a rotation ends it. Both events have a known length, with or
# without a checksum, and reading from any other place fails.
async sub is_closed_file ($self, $file, $size) {
    for my $length (map { ($_ + 4, $_) } 19, 27 + length next_file($file)) {
        my $events = await $self->rows('SHOW BINLOG EVENTS IN ? FROM ' . int($size - $length) . ' LIMIT 1', $file)
            ->else_done([]);
        return 1 if any { $_->{Event_type} =~ /\A(?:Stop|Rotate)\z/ && $_->{End_log_pos} == $size } @$events;
    }
    return 0;
}

async sub binlog_sizes ($self) {
    my $files = await $self->rows_that_may_stall('SHOW BINARY LOGS');
    return { map { $_->{Log_name} => 0 + $_->{File_size} } @$files };
}

# The places of the first transactions that this server itself wrote after a position; or, with `replicated`, applied.
async sub transactions_after ($self, $position, %options) {
    my $sizes = await $self->binlog_sizes;
    await $self->read_settings if !$self->{settings};
    my @files = sort { file_number($a) <=> file_number($b) }
        grep { file_number($_) >= file_number($position->{file}) } keys %$sizes;
    my @found;
    for my $file (@files) {
        my $from = $file eq $position->{file} ? $position->{pos} : 4;
        while (!@found && $from < $sizes->{$file}) {
            my $events = await $self->rows('SHOW BINLOG EVENTS IN ? FROM ' . int($from) . ' LIMIT 1000', $file);
            push @found, map { "$file:$_->{Pos}" }
                grep {
                ($_->{Server_id} == $self->{settings}{server_id} xor $options{replicated})
                    && $_->{Event_type} =~ /\A(?:Anonymous_)?Gtid(?:_tagged.*)?\z/
                } @$events;
            last if @$events < 1000 || $events->[-1]{Pos} <= $from;
            $from = $events->[-1]{Pos};
        }
    }
    return \@found;
}

async sub privileged_accounts ($self) {
    return [] if !$self->dialect->can('privileged_accounts_sql');
    my $rows = await $self->rows($self->dialect->privileged_accounts_sql);
    return [sort map { $_->{account} } @$rows];
}

# Fails if Regent may not read the accounts.
async sub may_replicate ($self, $user) {
    return scalar(
        (await $self->rows(
            q{SELECT 1 FROM mysql.user WHERE user = ? AND Repl_slave_priv = 'Y' /*!50706 AND account_locked = 'N' */},
            $user
        ))->@*
    );
}

async sub has_persisted_read_only ($self) {
    return $self->dialect->can_persist && scalar((await $self->rows($self->dialect->persisted_read_only_sql))->@*);
}

async sub stored_password ($self, $channel, $node) {
    if ($self->dialect->can('stored_password_sql')) {
        my $rows = await $self->rows($self->dialect->stored_password_sql($channel));
        return $rows->[0]{password};
    }
    await $node->start;
    my $stored = await $node->call(
        stored_password => path => $self->dialect->password_file($self->{settings}{datadir}, $channel));
    return $stored->{password};
}

async sub read_settings ($self) {
    my $rows = await $self->rows($self->dialect->settings_sql);
    state %old_name;
    my %value;
    for my $row (@$rows) {
        my $name = $old_name{ $row->{name} } //= Regent::Server::Dialect::old_name($row->{name});
        $value{$name} = $row->{value};
        $self->{real_name}{$name} = $row->{name};
    }
    my $on      = sub ($name) { ($value{$name} // '') eq 'ON' ? 1 : 0 };
    my $datadir = $value{datadir} =~ s{/+\z}{}r;
    return $self->{settings} = {
        flavor             => $self->dialect->flavor,
        version            => $self->dialect->version,
        release            => $self->dialect->release,
        server_id          => 0 + $value{server_id},
        uuid               => $value{server_uuid},
        started_at         => 0 + $value{uptime},
        clock              => 0 + $value{clock},
        gtid_mode          => $value{gtid_mode},
        workers            => 0 + ($value{slave_parallel_workers} // $value{slave_parallel_threads} // 0),
        sync_binlog        => 0 + $value{sync_binlog},
        flush_at_commit    => 0 + $value{innodb_flush_log_at_trx_commit},
        log_writer_threads => $on->('innodb_log_writer_threads'),
        log_bin            => $on->('log_bin'),
        strict_gtids       => $on->('gtid_strict_mode'),
        keeps_commit_order => $self->dialect->flavor eq 'mariadb'
            || $on->('slave_preserve_commit_order') && ($value{slave_parallel_type} // '') ne 'DATABASE' ? 1 : 0,
        log_updates        => $on->('log_slave_updates'),
        relay_log_purge    => $on->('relay_log_purge'),
        starts_replicating => ($value{skip_slave_start} // '') eq 'OFF' ? 1 : 0,
        event_scheduler    => $on->('event_scheduler'),
        encrypted_logs     => $on->('binlog_encryption') || $on->('encrypt_binlog'),
        clustered    => $on->('wsrep_on') ? 'Galera' : $value{group_replication_group_name} ? 'Group Replication' : '',
        datadir      => $datadir,
        compresses   => $on->('slave_compressed_protocol'),
        requires_tls => $on->('require_secure_transport'),
        instrumented => $self->dialect->flavor eq 'mariadb' || $on->('performance_schema') ? 1 : 0,
        skips_errors => ($value{slave_skip_errors} // 'OFF') !~ /\A(?:OFF)?\z/             ? 1 : 0,
        binlog_dir   => _absolute($datadir, dirname($value{log_bin_basename}   || 'log')),
        relay_dir    => _absolute($datadir, dirname($value{relay_log_basename} || 'log')),
        pid_file     => _absolute($datadir, $value{pid_file}),
        semisync     => _semisync(\%value, $on),
        %value{qw(basedir socket binlog_format binlog_storage_engine)},
    };
}

sub _absolute ($datadir, $path) { return $path =~ m{\A/} ? $path : $path eq '.' ? $datadir : "$datadir/$path" }

sub _semisync ($value, $on) {
    my $source = sub ($name) { $value->{"rpl_semi_sync_master_$name"} };
    return {
        available       => defined $source->('enabled') ? 1 : 0,
        enabled         => $on->('rpl_semi_sync_master_enabled'),
        active          => $on->('rpl_semi_sync_master_status'),
        waits_alone     => $on->('rpl_semi_sync_master_wait_no_slave'),
        can_acknowledge => defined $value->{rpl_semi_sync_slave_enabled} ? 1 : 0,
        acknowledges    => $on->('rpl_semi_sync_slave_enabled') || $on->('rpl_semi_sync_slave_status'),
        acknowledging   => $on->('rpl_semi_sync_slave_status'),
        wait_point      => $source->('wait_point'),
        timeout         => $source->('timeout'),
        acks            => 0 + ($source->('wait_for_slave_count') // 1),
        clients         => 0 + ($source->('clients')              // 0),
        fallbacks       => 0 + ($source->('no_times')             // 0),
    };
}

1;
