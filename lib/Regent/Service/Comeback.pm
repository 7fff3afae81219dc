package Regent::Service::Comeback;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# A primary that has restarted, or that a guard or an operation has closed: it is reopened, replaced, or left as it is.

use Regent::Act::Fence;
use Regent::Decide::Diagnosis 'diagnose_restart';
use Regent::Decide::Topology qw(has_restarted usurpers);
use Regent::Observe::Restart 'examine_primary';
use Regent::Util::Async 'value_within';

use Class::Tiny 'watcher';

sub cluster ($self) { return $self->watcher->cluster }

# True while it is not yet back in service. Until then, what was remembered of it is kept.
async sub is_pending ($self, $snapshot, $primary, %options) {
    my ($cluster, $id) = ($self->cluster, $primary->{id});
    await $self->_note_closing($snapshot, $primary) if $primary->{read_only} && !$cluster->policy->{observe};
    my $memory = $cluster->memory->data;
    return 0 if ($memory->{primary} // '') ne $id || !$memory->{closed} && !has_restarted($primary);

    $cluster->memory->set(guard => undef) if has_restarted($primary);
    return 1                              if $options{may_act} && await $self->_close_if_contested($snapshot, $primary);

    # Whoever opens it while Regent is paused has judged for themselves what is only a suspicion.
    my $is_taken_in_hand = !$options{may_act} && !$primary->{read_only};
    my $diagnosis        = diagnose_restart($snapshot, $primary, await examine_primary($cluster, $snapshot, $primary));
    if ($diagnosis->{fail_over} && !($diagnosis->{is_suspicion} && $is_taken_in_hand)) {
        $cluster->alert(restart => "$id: rewound: $diagnosis->{reason}", 'error');
        await $self->watcher->replace_live_primary($snapshot, $primary, $diagnosis);
        return 1;
    }
    return $self->_leave_as_it_is($primary) if $is_taken_in_hand || !$self->_needs_reopening($primary);
    return $options{may_act} ? await $self->_reopen($primary) : 1;
}

# A read-only primary is the operator's wish, unless another manager or the guard closed it.
async sub _note_closing ($self, $snapshot, $primary) {
    my ($cluster, $memory) = ($self->cluster, $self->cluster->memory);
    my $is_same = ($memory->data->{primary} // '') eq $primary->{id};
    return if $memory->data->{closed} && $is_same;

    my $node = $cluster->node($primary->{id});
    my $guard =
        $snapshot->{settings}{self_fence} && $node->is_ready && await value_within(1, $node->call('guard_has_closed'));
    my $by_guard = $guard && $guard->{closed};
    return if !$by_guard && !($memory->data->{took_over} && $memory->data->{was_open});

    my $former = $memory->server($memory->data->{primary} // '') // $primary;
    my $wanted = $memory->data->{owed}                           // $former->{semisync};
    $cluster->learning->follow_change($snapshot, $primary) if !$is_same;
    $memory->set(closed => { semisync => $wanted }, owed => undef, guard => undef);
    await $memory->save;
    return $by_guard && await value_within(1, $node->call(guard_stop => forget => 1));
}

# It has started writable, beside a replica that someone made writable while it was down.
async sub _close_if_contested ($self, $snapshot, $primary) {
    my ($cluster, $id) = ($self->cluster, $primary->{id});
    return 0 if $primary->{read_only} || !$cluster->memory->data->{contested} || !$cluster->policy->{demotes_deposed};
    my ($usurper) = usurpers($snapshot, $id) or return 0;
    await Regent::Act::Fence::demote($cluster, $id);
    $cluster->memory->set(closed => { semisync => $primary->{remembered}{semisync} });
    $cluster->alert(
        restart => "$id came back writable and was demoted, since $usurper->{id} has been made writable in its place",
        'error'
    );
    return 1;
}

sub _has_lost_semisync ($primary) {
    return ($primary->{remembered} // {})->{semisync}{enabled} && !$primary->{semisync}{enabled};
}

sub _needs_reopening ($self, $primary) {
    my ($policy, $memory) = ($self->cluster->policy, $self->cluster->memory->data);
    return 0 if !$policy->{reopens} || $policy->{observe};
    return $memory->{closed}
        || $memory->{was_open} && ($primary->{read_only} || $primary->{is_blocked} || _has_lost_semisync($primary));
}

sub _leave_as_it_is ($self, $primary) {
    my $cluster = $self->cluster;
    $cluster->log->warning("$primary->{id} restarted in place") if has_restarted($primary);
    $cluster->memory->set(closed => undef) if !$primary->{read_only};
    $cluster->memory->set(owed => $primary->{remembered}{semisync})
        if _has_lost_semisync($primary) && $cluster->policy->{moves_semisync} && !$cluster->memory->data->{owed};
    return 0;
}

async sub _reopen ($self, $primary) {
    my ($watcher, $cluster, $id) = ($self->watcher, $self->cluster, $primary->{id});
    $cluster->memory->set(closed => { semisync => $primary->{remembered}{semisync} })
        if $primary->{read_only} && !$cluster->memory->data->{closed};
    my $record = await $watcher->manager->perform($watcher->manager->create(reopen => primary => $id));
    $cluster->alert(restart => $record->{error} // "$id was reopened at $record->{id}");
    $watcher->wake if !$record->{error};
    return 1;
}

1;
