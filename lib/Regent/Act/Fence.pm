package Regent::Act::Fence;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Stops a failed primary from taking writes, by whatever means are at hand, and records each fence that holds.

use Regent::Decide::Topology qw(followers is_stopped);
use Regent::Route::Vip;
use Regent::Util::Async qw(delay now within);
use Regent::Util::Error qw(error_kind error_text);

use Class::Tiny 'gate';

use constant STRAY_SECONDS => 3;

# `proved` fences satisfy require_fence. Behind one that `stops_binlog`, the end of the binlog is final.
my %FENCE = (
    process_gone  => { proved => 1, stops_binlog => 1 },
    demoted       => { proved => 1, stops_binlog => 1 },
    powered_off   => { proved => 1, stops_binlog => 0 },
    ackers_frozen => { proved => 1, stops_binlog => 0 },
    lease_expired => { proved => 0, stops_binlog => 0 },
);

sub cluster ($self) { return $self->gate->cluster }
sub record  ($self) { return $self->gate->record }

sub add ($self, $name, $text) {
    my $record = $self->record;
    $record->{fences} =
        [(grep { $_->{name} ne $name } $record->{fences}->@*), { $FENCE{$name}->%*, name => $name, text => $text }];
    return;
}

sub holds ($self, $name) {
    return grep { $_->{name} eq $name } $self->record->{fences}->@*;
}

sub is_proved ($self) {
    return grep { $_->{proved} } $self->record->{fences}->@*;
}

sub rests_on ($self, $name) { return is_sole_proof($self->record, $name) }

sub is_sole_proof ($record, $name) {
    my @proved = grep { $_->{proved} } ($record->{fences} // [])->@*;
    return @proved == 1 && $proved[0]{name} eq $name;
}

sub text ($self) {
    return join('; ', map { $_->{text} } $self->record->{fences}->@*) || 'unfenced';
}

# Demotes a primary that answers, and kills one that does not, or cannot be demoted.
async sub close_primary ($self) {
    my ($cluster, $record) = ($self->cluster, $self->record);
    my ($id,      $host)   = @$record{qw(primary host)};
    await $self->gate->confirm if $host->{answers};
    $record->{fences} = [];

    # A primary that was dead and answers has restarted, perhaps without semi-sync.
    $record->{semisync}{fences} = 0 if $host->{answers};
    $self->add(ackers_frozen => 'too few replicas are left to acknowledge its commits')
        if $record->{semisync}{fences};

    if ($host->{answers} && $record->{diagnosis}{name} ne 'stalled') {
        my $was_open = eval { await within(5, demote($cluster, $id), "$id was not demoted") };
        my $error    = $@;
        $record->{semisync}{proves_nothing_lost} = 0 if $was_open || $error;
        return $self->add(demoted => 'it was made read-only and its clients were ended') if !$error;
        $cluster->log->warning(error_text($error));
    }
    return $self->add(process_gone => 'its process is gone') if $host->{process} eq 'gone' && !$host->{answers};
    return                                                   if !$host->{can_kill};

    $record->{irreversible} = 1;
    my $killed = eval { await $self->gate->kill_server($id) };
    die $@ if error_kind($@) eq 'lock';
    return $cluster->log->warning("$id could not be killed: " . ($killed ? 'it does not end' : error_text($@)))
        if !$killed || $killed->{state} ne 'gone';
    @$host{qw(process answers)} = ('gone', 0);
    return $self->add(process_gone => 'its process was killed');
}

async sub power_off ($self, $change) {
    my $record = $self->record;
    $record->{irreversible} = 1;
    my $host_is_up = await $self->gate->power_off($change);
    $record->{host}->@{qw(binlog reachable answers)} = (0, 0, 0) if !$host_is_up;
    return $self->add(
        powered_off => $host_is_up ? 'shutdown_script ended its process' : 'shutdown_script powered its host off');
}

# A host that is off, or was silent a moment ago behind its frozen ackers, would only make a probe wait.
sub needs_no_probe ($self, $seconds_since_probe) {
    my ($host, $diagnosis) = $self->record->@{qw(host diagnosis)};
    return 0 if $host->{reachable} || $host->{answers};
    return 1 if $self->holds('powered_off');
    return $self->holds('ackers_frozen') && $diagnosis->{name} eq 'silent' && $seconds_since_probe < 0.25;
}

# The guard can be a quarter of a lease into a question when the lease ends, and then needs time to demote.
async sub wait_out_lease ($self, $frozen_at) {
    my $lease = $self->record->{lease} // return;
    my $until = $frozen_at + 1.3 * $lease + 0.7;
    await delay($until - now) while now < $until;
    return $self->add(lease_expired => q{its guard's lease ran out (presumed, not proved)});
}

# For a former primary that has just been seen to answer. Resolves to whether it was writable.
async sub demote ($cluster, $id) {
    my $server = $cluster->server($id);
    await $cluster->lock->log_in($server, answering => 1);
    my ($was_open, $settings) = await Future->needs_all($server->is_writable, $server->read_settings);
    _note_first_contact($cluster->memory, $id, $settings);
    await $server->demote(seal => $cluster->policy->{seals});
    return $was_open;
}

# A demotion may turn semi-sync off, so afterwards nothing shows whether it had held.
sub _note_first_contact ($memory, $id, $settings) {
    my $mark = $memory->data->{deposed}{$id} // return;
    return $memory->mark(deposed => $id, { first_contact => { $settings->%{qw(started_at semisync clock)} }, %$mark });
}

# A replica that is writable and stopped may be a promotion whose clients have yet to come. $kept is left as it is.
async sub close_strays ($cluster, $snapshot, $primary_id, $kept = undef) {
    my @strays = grep { !$_->{read_only} && !$_->{no_master} && is_stopped($_) } followers($snapshot, $primary_id);
    for my $id (grep { $_ ne ($kept // '') } map { $_->{id} } @strays) {
        await within(STRAY_SECONDS, $cluster->server($id)->forbid_writes, "the writable replica $id was not closed");
        $cluster->log->warning("$id was writable and did not replicate, and has been made read-only");
    }
    return;
}

async sub clear_host ($cluster, $id) {
    my ($node, $config) = ($cluster->node($id), $cluster->server($id)->config);
    return if !$config->{vip} && !$config->{self_fence};
    await $node->start;
    await $node->call(guard_stop => forget                                          => 1);
    await $node->call(vip_remove => Regent::Route::Vip::address_of($config), number => $cluster->number)
        if $config->{vip};
    return;
}

1;
