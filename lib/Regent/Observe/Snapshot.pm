package Regent::Observe::Snapshot;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

use Exporter 'import';
use List::Util qw(all any first max min);
use Regent::Config;
use Regent::Decide::Ackers 'is_acking';
use Regent::Decide::Containment 'has_gtids';
use Regent::Decide::Topology qw(is_parked is_receiving is_stopped is_up known source_of);
use Regent::Position::File 'compare_positions';
use Regent::Util::Async qw(background now settle_all value_within wall_time within);
use Regent::Util::Error qw(error_kind error_text);

our @EXPORT_OK = qw(FEED_USER);

# A replica that is on the feed, or parked, has a user name that starts like this.
use constant FEED_USER => 'regent_feed_';

my @PREFERENCES = qw(id section candidate_master no_master ignore_fail site multi_tier_slave);
my @SETTINGS    = qw(
    ping_interval ping_type failure_timeout failover_grace failover_cooldown shutdown_timeout max_loss require_fence
    self_fence boot_read_only auto_rejoin auto_rewind cross_site check_repl_delay check_repl_filter latest_priority vip
    semisync semisync_degrade max_lag host_timeout
);

use constant {
    MOST_PATIENCE            => 5,
    ANSWERS_TO_WAIT_FOR      => 4,
    ROUTINE_GRANT_SECONDS    => 15,
    ROUTINE_OBSTACLE_SECONDS => 5
};

# %options: patience (seconds), skip (a server's id), routine (a monitor's round, which asks less often what rarely changes), and
# those of Regent::Server::observe.
async sub take ($class, $cluster, %options) {
    my @servers = $cluster->servers;
    my $began   = now;
    my @reads   = map { _read($cluster, $_, %options) } @servers;
    await settle_all(@reads);
    my @rows    = map  { _row($cluster, $servers[$_], $reads[$_]) } 0 .. $#servers;
    my @reached = grep { is_up($_) } @rows;
    _choose_channel($_, \@rows, \@servers) for @reached;
    _trace_feed($_, \@reached) for grep { !$_->{channel} } @reached;

    await settle_all(map { _look_for_writes($cluster, $_) } grep { _may_have_written($_) } @reached);
    for my $row (grep { !$options{quick} && $_->{state} eq 'up' && $_->{semisync}{enabled} } @rows) {
        $row->{semisync}   = { $row->{semisync}->%*, strangers => await _strangers($cluster, $row, \@rows) };
        $row->{awaits_ack} = await _awaits_ack($cluster, $row, \@reached);
    }

    my $config  = $cluster->config;
    my $primary = $cluster->memory->data->{primary};
    return {
        time      => wall_time,
        number    => $cluster->number,
        taken_at  => $began,
        slowed_by => min(now - $began, max map { _allowance($cluster, $_) } @servers),
        watched   => $primary && $cluster->watch->holds($primary) ? $primary : undef,
        servers   => \@rows,
        memory    => $cluster->memory->data,
        settings  => { (map { $_ => $config->get($_) } @SETTINGS), power_off => !!$config->get('shutdown_script') },
    };
}

# A primary goes on counting an acker that has died, until it next has something to send to it.
async sub _awaits_ack ($cluster, $row, $reached) {
    my $ackers = grep { is_acking($_) } @$reached;
    return 0 if $row->{read_only} || $ackers >= $row->{semisync}{acks};
    my $sessions = (await value_within(1, $cluster->server($row->{id})->sessions)) // [];
    return scalar grep { $_->{time} && ($_->{state} // '') =~ /semi-sync ACK/i } @$sessions;
}

sub _read ($cluster, $server, %options) {
    my $patience = max $options{patience} // 1, _allowance($cluster, $server);
    return Future->fail(Regent::Util::Error->new(unreachable => 'it was not asked'))
        if $server->id eq ($options{skip} // '');
    return Future->fail(Regent::Util::Error->new(timeout => 'it does not answer')) if $server->silent_for > $patience;

    # Only of the primary is the rest worth knowing when its binlog is blocked; such a replica is of no use.
    my $is_primary = _is_primary($cluster, $server);
    return Future->fail(Regent::Util::Error->new(timeout => 'it does not answer'))
        if !$is_primary && $server->busy_for > $patience;
    my $read = _observe($cluster, $server, %options, binlog_patience => $is_primary && 0.7 * $patience);
    return within($patience, $read, 'no answer') if $server->is_connected || !$server->is_silent;
    background($read);
    return Future->fail($server->failure);
}

# Slow is not dead: a replica that has lately been slow to answer is waited for.
sub _allowance ($cluster, $server) {
    return _is_primary($cluster, $server) ? 0 : min MOST_PATIENCE, ANSWERS_TO_WAIT_FOR * $server->slowness;
}

sub _is_primary ($cluster, $server) { return $server->id eq ($cluster->memory->data->{primary} // '') }

# That a server has restarted, or has ended an idle connection, shows only when the connection is used.
sub _observe ($cluster, $server, %options) {
    my $read = sub () {
        $cluster->lock->log_in($server)->then(sub (@) { _observe_fully($server, %options) });
    };
    return $read->() if !$server->is_connected;
    return $read->()->else(sub ($error, @) { error_kind($error) eq 'unreachable' ? $read->() : Future->fail($error) });
}

async sub _observe_fully ($server, %options) {
    my $row = await $server->observe(%options);
    return $row if $options{quick};
    my $is_calm = $options{routine} && all { _is_abreast($_) } $row->{channels}->@*;
    $row->{obstacle} = await $server->obstacle($is_calm ? ROUTINE_OBSTACLE_SECONDS : 0) if $row->{channels}->@*;
    $row->{missing_privileges} = await $server->missing_privileges($options{routine} ? ROUTINE_GRANT_SECONDS : ());
    return $row;
}

# Whatever lock there may be has held nothing up so far.
sub _is_abreast ($channel) {
    return $channel->{receiver} eq 'running' && $channel->{applier} eq 'running' && !$channel->{lag};
}

sub _row ($cluster, $server, $read) {
    my $error = $read->failure;
    my $node  = $cluster->node($server->id);
    return {
        $error ? () : $read->result->%*,
        $server->config->%{@PREFERENCES},
        state      => !$error ? 'up' : error_kind($error) eq 'sql' ? 'error' : 'down',
        error      => $error  && error_text($error),
        locked     => !$error && (!$cluster->lock->is_wanted || $server->is_locked) ? 1 : 0,
        session    => $server->lock_session,
        helper     => $node->is_ready ? 1 : 0,
        drained    => $cluster->memory->drain_of($server->id),
        remembered => $cluster->memory->server($server->id),
        rehearsed  => $cluster->rehearsed->{ $server->id } //= {},
    };
}

# Without GTIDs, only its binlog shows that a replica has taken writes.
sub _may_have_written ($row) {
    my $before = $row->{remembered} // return 0;
    return 0 if has_gtids($row) || !$before->{channel} || !$before->{binlog} || !$row->{binlog};
    return 0 if $row->{channel}   && !is_stopped($row);
    return 0 if is_parked($row)   && ($row->{read_only} || !$before->{read_only});
    return 0 if $row->{read_only} && $row->{started_at} == $before->{started_at};
    return compare_positions($row->{binlog}, $before->{binlog}) > 0;
}

async sub _look_for_writes ($cluster, $row) {
    my $own = await value_within(0.5, $cluster->server($row->{id})->transactions_after($row->{remembered}{binlog}));
    return $row->{has_written} = $own && @$own ? 1 : 0;
}

# The ackers that are none of the configured servers. One that is not seen to acknowledge is recognised by its server id.
async sub _strangers ($cluster, $source, $rows) {
    my @ackers   = grep { source_of(known($_)) eq $source->{id} && known($_)->{semisync}{acknowledges} } @$rows;
    my @attached = grep { is_receiving($_)                      && $_->{semisync}{acknowledging} } @ackers;
    my $others   = $source->{semisync}{clients} - @attached;
    return 0 if $others <= 0;

    my $ids       = await value_within(0.5, $cluster->server($source->{id})->replica_ids);
    my %is_listed = map  { $_ => 1 } ($ids // [])->@*;
    my @lingering = grep { !is_receiving($_) && ($ids ? $is_listed{ known($_)->{server_id} } : !is_up($_)) } @ackers;
    return max 0, $others - @lingering;
}

# The cluster's channel is the one whose source is a configured server. Replicas may know that server by an
# address that the config does not mention, so its UUID or id serves too; ids repeat between clusters, though.
sub _choose_channel ($row, $rows, $servers) {
    my @channels = delete($row->{channels})->@*;
    my @others   = grep { $_ != $row } @$rows;
    for my $channel (@channels) {
        $channel->{on_feed} = index($channel->{user}, FEED_USER) == 0 ? 1 : 0;
        my $source = first { _has_address($_->config, $channel) } @$servers;
        my $known =
            first { _is_identified($_->{server_id} ? $_ : $_->{remembered}, $channel, scalar @channels) } @others;
        $channel->{source} = $source ? $source->id : $known && $known->{id};
    }
    $row->{channel}        = first { $_->{source} } @channels;
    $row->{other_channels} = [grep { $_ != ($row->{channel} // 0) } @channels];
    return;
}

# A feed poses as the replica's own source. This manager may never have read that server, and a restart makes the
# replica forget its id.
sub _trace_feed ($row, $rows) {
    my $feed  = (first { $_->{on_feed} } $row->{other_channels}->@*) // return;
    my @alike = grep { $_->{channel} && $feed->{source_id} && $_->{channel}{source_id} == $feed->{source_id} } @$rows;
    $feed->{source} = (first { length } map { source_of($_) } @alike, $row->{remembered} // ()) // return;
    $row->{channel} = $feed;
    return $row->{other_channels} = [grep { $_ != $feed } $row->{other_channels}->@*];
}

sub _has_address ($config, $channel) {
    return 0 if $channel->{port} != $config->{port} && $channel->{port} != ($config->{repl_port} // 0);
    state %resolved;
    my @names =
        ($channel->{host}, ($resolved{ $channel->{host} } //= [Regent::Config::addresses_of($channel->{host})])->@*);
    my %is_own = map { lc() => 1 } grep { defined } @$config{qw(hostname ip repl_host)};
    return any { $is_own{ lc() } } @names;
}

sub _is_identified ($server, $channel, $channel_count) {
    return 0                                                  if !$server;
    return $channel->{source_uuid} eq ($server->{uuid} // '') if $channel->{source_uuid};
    return ($channel_count == 1 || $channel->{on_feed}) && $channel->{source_id} == $server->{server_id};
}

1;

__END__

=head1 NAME

Regent::Observe::Snapshot - the cluster as plain data, read from all servers at once

=head1 DESCRIPTION

A snapshot has C<time>, C<taken_at> (monotonic), C<slowed_by> (the seconds spent on slow servers),
C<number> (of the last promotion), C<settings>, C<memory> (see L<Regent::State::Memory>), C<watched> (the
primary, while what is remembered of it is current) and C<servers>, a row for each:

    id, section, candidate_master, ...   from the config
    state        up, error (it answered with an error) or down
    locked       this manager holds its lock; `session` tells one holding of it from the next
    helper       the helper on its host is running
    drained      it is out of service for maintenance: { by, reason, since, until }
    obstacle     what keeps a replica from applying anything now
    has_written  without GTIDs: a stopped replica has logged transactions of its own since it was remembered
    rehearsed    what trials have shown; see Regent::Observe::Rehearsal and Regent::Service::Drift
    remembered   its row as last seen while the primary was alive
    channel      its replication from a member of the cluster, whose id is channel->{source}

A row that is C<up> also has everything that L<Regent::Server::Reading> observes. The functions under
C<Regent::Decide> take a snapshot and touch nothing else.

=cut
