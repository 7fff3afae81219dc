package Regent::Server::Reading;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Where a server stands, as plain data: whether it answers and takes writes, its position, and its replication.

use parent 'Regent::Server::Session';

use List::Util 'first';
use Regent::Node::Probe;
use Regent::Node::ReadOnly 'means_read_only';
use Regent::Position::File 'position';
use Regent::Util::Async qw(delay now readable within);
use Regent::Util::Error qw(error_kind fail);
use Socket              qw(SOCK_DGRAM getaddrinfo);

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

# The time in the newest row of a pt-heartbeat table. Only differences between servers are used, so its zone does not matter.
async sub _heartbeat ($self) {
    my $table = join '.', map { $self->dialect->quote_name($_) } split /\./, $self->config->{heartbeat_table};
    my $rows  = await $self->rows("SELECT TIMESTAMPDIFF(MICROSECOND, '2000-01-01', MAX(ts)) / 1e6 AS beat FROM $table")
        ->else_done([]);
    return $rows->[0]{beat};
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
        . await $self->own_account;
    return {
        readers        => [map { $_->{host} =~ s/:\d+\z//ar } @$readers],
        listed         => [map { { host => $_->{Host}, port => $_->{Port} } } ($listed // [])->@*],
        listing_advice => $advice || undef,
    };
}

1;
