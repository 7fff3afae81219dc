package Regent::Server;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# One database server, and the changes that Regent makes to it. Each base class adds the statements on one subject to
# Regent::Server::Session. With them and the dialects, this is all of the manager's SQL.

use parent qw(
    Regent::Server::Accounts
    Regent::Server::Activity
    Regent::Server::Binlogs
    Regent::Server::Copying
    Regent::Server::Reading
    Regent::Server::Settings
);

use Regent::Server::Connection;
use Regent::Server::Dangerous;
use Regent::Server::Rewinding;
use Regent::Util::Async qw(background delay failure_of poll settle_all value_within);
use Regent::Util::Error 'fail';

use constant FAREWELL_SECONDS => 0.04;

sub dangerous ($self) { return Regent::Server::Dangerous->new(server => $self) }
sub rewinding ($self) { return Regent::Server::Rewinding->new(server => $self) }

# Keeps a statement pending on the server, so that a crash ends it at once. It is answered every $seconds, and
# then $go_on is asked. It ends any earlier pulse, also one that is still logging in.
async sub pulse ($self, $seconds, $go_on) {
    my $number = ++$self->{pulses};
    $self->drop_connection('pulse') if $self->{pulse} && $self->{pulse}->is_waiting;
    my $connection = await $self->extra_connection('pulse');
    return if $number != $self->{pulses};
    return await $connection->repeat(sprintf('DO SLEEP(%.3f)', $seconds), $go_on);
}

async sub trial_login ($self) { return (await Regent::Server::Connection->establish($self->config))->hang_up }

# For ping_type=INSERT, on the table that MHA uses for it.
async sub trial_write ($self) {
    my $connection = await $self->extra_connection('writer');
    my $write = 'INSERT INTO infra.chk_masterha VALUES (1, UNIX_TIMESTAMP()) ON DUPLICATE KEY UPDATE val = val + 1';
    return if !await failure_of($connection->query($write));
    await $connection->query('CREATE DATABASE IF NOT EXISTS infra');
    await $connection->query(
        'CREATE TABLE IF NOT EXISTS infra.chk_masterha (`key` TINYINT NOT NULL PRIMARY KEY, val INT UNSIGNED NOT NULL DEFAULT 0)'
    );
    return await $connection->query($write);
}

async sub start_applier ($self, $channel) {
    await $self->keep_relay_log($channel);
    return await $self->change($self->dialect->start_applier_sql($channel));
}

sub leaves_gtids_to_start ($self, $channel) {
    return scalar(my @statement = $self->dialect->keep_relay_log_sql($channel));
}

# To be called before a thread starts: see Regent::Server::Dialect::MariaDB.
async sub keep_relay_log ($self, $channel) {
    my @statement = $self->dialect->keep_relay_log_sql($channel);
    return @statement && await $self->change_source(@statement);
}

sub stop_applier ($self, $channel) { return $self->change($self->dialect->stop_sql($channel, 'SQL_THREAD')) }

# Against a frozen source the statement takes two seconds, unless the thread is killed. MariaDB does not say
# which channel a thread serves, so there only a server's sole receiver is killed.
async sub stop_receiver ($self, $channel, %options) {
    my $kill = async sub () {
        my @receivers = grep { $_->{kind} eq 'receiver' } (await $self->replication_threads($channel))->@*;
        my $is_mysql  = $self->dialect->flavor eq 'mysql';
        return if @receivers != 1 || !$is_mysql && $self->{channel_count} != 1;
        await $self->kill_threads(CONNECTION => $receivers[0]{id});

        # On its way out, MariaDB's semi-sync receiver logs in to the source. Only the statement's signal interrupts
        # that, and one that comes too early is repeated after two seconds. Nothing shows when the login has begun.
        return !$is_mysql && $self->{settings}{semisync}{acknowledges} && await delay(FAREWELL_SECONDS);
    };
    await $kill->() if $options{source_hangs} && $channel->{receiver} ne 'stopped';
    return await $self->change($self->dialect->stop_sql($channel, 'IO_THREAD'));
}

# MySQL's workers wait a minute for the rest of a half-received transaction. Killing them rolls it back, and
# is done only while none of them is executing anything.
async sub stop_replication ($self, $channel) {
    my $stop = background($self->change($self->dialect->stop_sql($channel)));
    my $idle = 0;
    while ($self->dialect->flavor eq 'mysql' && !await value_within(0.05, $stop->then_done(1))) {
        last if $stop->is_ready;
        $idle = (await $self->applier_is_idle({ %$channel, read_all => 1 })) ? $idle + 1 : 0;
        next if $idle < 2;
        my $threads = await $self->replication_threads($channel);
        await $self->kill_threads(CONNECTION => map { $_->{id} } grep { $_->{kind} ne 'receiver' } @$threads);
    }
    return await $stop;
}

sub set_scheduler ($self, $is_on) { return $self->change('SET GLOBAL event_scheduler = ' . ($is_on ? 'ON' : 'OFF')) }

# Without DEFINER, an event would from now on run as Regent's account.
async sub enable_events ($self, @events) {
    my %is_wanted = map { ("$_->{db}\0$_->{name}" => 1) } @events;
    my $disabled  = await $self->rows(
        q{SELECT event_schema AS db, event_name AS name, definer AS definer FROM information_schema.events WHERE status <> 'ENABLED'}
    );
    for my $event (grep { $is_wanted{"$_->{db}\0$_->{name}"} } @$disabled) {
        my ($definer, $name) = map {
            join shift @$_, map { $self->dialect->quote_name($_) }
                grep { length }
                @$_
        } ['@', $event->{definer} =~ /\A(.*)\@(.*)\z/s], ['.', @$event{qw(db name)}];
        await $self->change("ALTER DEFINER = $definer EVENT $name ENABLE");
    }
    return;
}

# Logs empty transactions that stand for a replica's errant ones.
async sub cover_gtids ($self, $errant, $own) {
    my $error;
    for my $statement ($self->dialect->cover_gtids_sql($errant, $own)) {
        last if $error = await failure_of($self->change($statement));
    }

    await $self->change('ROLLBACK');
    await $self->change($self->dialect->restore_session_sql);
    die $error if $error;
    return;
}

async sub flush_logs ($self) {
    await $self->change('FLUSH LOCAL ENGINE LOGS');
    return await $self->change('FLUSH LOCAL BINARY LOGS');
}

sub flush_tables ($self) { return $self->change('FLUSH NO_WRITE_TO_BINLOG TABLES') }

# On MariaDB, a session that began under the seal stays read-only for life, so all later than $spared are ended.
async sub unseal ($self, $spared = 0) {
    await $self->change($self->dialect->unseal_sql);

    # The strongest level is part of the seal: it would keep Regent from storing a position.
    await $self->forbid_writes if $self->dialect->has_read_only_levels && !await $self->is_writable;
    return $self->dialect->seal_stops_applier && await $self->end_clients(after => $spared);
}

async sub let_applier_write ($self) {
    return $self->dialect->seal_stops_applier && (await $self->progress)->{sealed} && await $self->unseal;
}

# Waits for running writes and commits, and holds up new ones meanwhile. With `seal`, it stops privileged
# accounts too.
async sub forbid_writes ($self, %options) {
    return await $self->change('SET GLOBAL read_only = 1') if !$options{seal};
    return await $self->change($self->dialect->close_sql);
}

# For sessions that were open before forbid_writes and that MariaDB lets through. It must follow that at once, since
# its own connection does not show that Regent holds the lock.
async sub hold_write_lock ($self, %options) {
    return if !$self->dialect->needs_lock_to_block && $options{seal};
    my $blocker = await $self->extra_connection('blocker');
    return await $blocker->query('FLUSH TABLES WITH READ LOCK');
}

async sub prepare_write_lock ($self, %options) {
    return if !$self->dialect->needs_lock_to_block && $options{seal};
    my $blocker = await $self->extra_connection('blocker');
    return await $blocker->query(
        'SET SESSION wait_timeout = ' . int 1 + $self->config->{lock_timeout} + 2 * $self->config->{hook_timeout});
}

# Also withdraws a request for either block that is still waiting, and that others would queue behind.
async sub release_write_lock ($self) {
    my $blocker = $self->{blocker};
    my @errors  = await settle_all(
        $self->is_busy ? $self->kill_threads(QUERY      => $self->control_id) : (),
        $blocker       ? $self->kill_threads(CONNECTION => $blocker->id)      : (),
    );
    $self->drop_connection('blocker');
    die $_ for grep { defined } @errors;
    return;
}

async sub end_clients ($self, %options) {
    my $clients = await $self->side_rows($self->dialect->clients_sql(
        $options{only_waiting} ? q{state LIKE 'Waiting for%lock'} : 'id > ' . int($options{after} // 0)
    ));
    my %is_own = map { $_ => 1 } $self->own_ids;
    return await $self->kill_threads(CONNECTION => grep { !$is_own{$_} } map { $_->{id} } @$clients);
}

# Commits that wait for an acknowledgement keep read-only from taking hold, and turning semi-sync off
# acknowledges them. So: queue the block, which no new writer can pass; end every client; only then release.
async sub demote ($self, %options) {
    my $closing = background($self->forbid_writes(%options));
    my $queued  = async sub () {
        return 1 if $closing->is_ready;
        my $own =
            await $self->side_rows('SELECT state FROM information_schema.processlist WHERE id = ' . $self->control_id);
        return @$own && ($own->[0]{state} // '') =~ /\AWaiting for .*lock/;
    };
    await poll(5, $queued) or fail(timeout => $self->id . ' did not start to block writes');
    await value_within(0.02, $closing);    # commits in flight either finish or settle into their wait
    die $closing->failure if $closing->is_failed;
    await $self->end_clients;
    if (!await value_within(0.05, $closing->then_done(1))) {
        my $on = await $self->side_rows(q{SHOW GLOBAL VARIABLES WHERE Value = 'ON'}
                . q{ AND Variable_name IN ('rpl_semi_sync_master_enabled', 'rpl_semi_sync_source_enabled')});
        await $self->side_rows("SET GLOBAL $on->[0]{Variable_name} = 0") if @$on && !$closing->is_ready;
    }
    await $closing;
    await failure_of($self->set_scheduler(0)) if $options{seal};    # fails where the scheduler is disabled for good
    return await $self->end_clients;
}

# $wanted has the shape that observe() gives. Turning it off acknowledges any commit that waits.
async sub set_semisync ($self, $wanted) {
    my $name = sub ($setting) { $self->{real_name}{"rpl_semi_sync_master_$setting"} };
    return                                                         if !$name->('enabled') && !$wanted->{enabled};
    fail(refused => $self->id . ' has no semi-sync source plugin') if !$name->('enabled');

    my @settings =
        !$wanted->{enabled}
        ? ()
        : (
        [timeout              => $wanted->{timeout} =~ /\A(\d+)\z/a],
        [wait_point           => $wanted->{wait_point} eq 'AFTER_SYNC' ? 'AFTER_SYNC' : 'AFTER_COMMIT'],
        [wait_no_slave        => $wanted->{waits_alone}                ? 1            : 0],
        [wait_for_slave_count => int $wanted->{acks}],
        );
    push @settings, [enabled => $wanted->{enabled} ? 1 : 0];
    return await $self->change('SET ' . join ', ',
        map { 'GLOBAL ' . $name->($_->[0]) . " = $_->[1]" } grep { $name->($_->[0]) } @settings);
}

sub admit_clients ($self) { return $self->change($self->dialect->admit_clients_sql) }

# A connection that ends before its login counts towards max_connect_errors, and a frozen server leaves a probe no
# other way. Setting the size empties the cache on every version. The side connection outlives a freeze.
sub forget_connect_errors ($self) { return $self->side_rows('SET GLOBAL host_cache_size = @@global.host_cache_size') }

# With `for_good`, also after a restart, where the server can store that.
sub become_acker ($self, %options) {
    my $name  = $self->{real_name}{rpl_semi_sync_slave_enabled} // return Future->done;
    my $scope = $options{for_good} && $self->dialect->can_persist ? 'PERSIST' : 'GLOBAL';
    return $self->change("SET $scope $name = 1");
}

# $side is source or replica.
async sub load_semisync_plugin ($self, $side) {
    await $self->change($self->dialect->semisync_plugin_sql($side));
    return await $self->read_settings;
}

sub set_number ($self, $name, $value) {
    return $self->change('SET GLOBAL ' . ($self->{real_name}{$name} // $name =~ s/\W//gr) . ' = ' . int $value);
}

sub set_boot_read_only ($self, $wanted) { return $self->change($self->dialect->boot_read_only_sql($wanted)) }

# How a program on a database host logs in to this server, as the lines of a [client] group.
sub client_options ($self) {
    my $account = $self->config;
    my %tls     = map { $account->{$_} ? (tr/_/-/r => $account->{$_}) : () } qw(ssl_ca ssl_cert ssl_key);
    return { host => $account->{ip}, protocol => 'TCP', $account->%{qw(port user password)}, %tls };
}

# What the guard needs to do to this server, as plain SQL.
sub guard_statements ($self) {
    my $dialect = $self->dialect;
    return {
        status_sql  => $dialect->channels_sql,
        close_sql   => $dialect->close_sql,
        clients_sql => $dialect->clients_sql(q{IFNULL(info, '') NOT LIKE 'SET GLOBAL %read_only = %'}),
    };
}

# A change of source sets relay_log_purge as a side effect.
async sub change_source ($self, @statement) {
    await $self->change(@statement);
    return await $self->set_number(relay_log_purge => $self->{settings}{relay_log_purge});
}

1;
