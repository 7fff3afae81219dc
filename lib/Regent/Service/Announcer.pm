package Regent::Service::Announcer;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Keeps the routes pointing at the primary: as a monitor starts, when others have changed the primary, and when an
# operation could not publish it.

use List::Util 'min';
use Regent::Act::Gate;
use Regent::Decide::Gate 'is_uncontested';
use Regent::Decide::Topology 'is_deposed';
use Regent::Operation::Publish;
use Regent::Util::Async qw(background failure_of now settle_all);
use Regent::Util::Error 'error_text';

use Class::Tiny qw(cluster manager);

use constant { FIRST_RETRY_SECONDS => 1, LAST_RETRY_SECONDS => 60, MEND_SECONDS => 5 };

# Another manager may have moved the routes meanwhile.
sub start_afresh ($self) { return delete @$self{qw(told was_certain)} }

sub announce_due ($self, $snapshot, $primary) {
    my ($cluster, $id) = ($self->cluster, $primary->{id});
    return                      if $primary->{read_only} || !$cluster->policy->{announces} || $self->manager->operation;
    return $self->_publish($id) if $cluster->memory->data->{unpublished};

    # An operation of this manager has told the routes itself.
    my $generation = $self->manager->generation;
    my $is_own     = $self->{told} && $generation != ($self->{generation} // $generation);
    $self->{generation} = $generation;
    my $is_certain = is_uncontested($snapshot, $id);
    my $is_new     = ($self->{told} // '') ne $id;
    return if !$is_new && ($self->{was_certain} || !$is_certain);
    @$self{qw(told was_certain)} = ($id, $is_certain || $is_own);
    return if $is_own && $is_new;

    my $telling = $self->_announce($snapshot, $id, $is_certain);
    return background(
        failure_of($telling)->on_done(sub ($error) {
            $cluster->alert(announce => $error && error_text($error));
        })
    );
}

# A restart of the network takes the vip away, or brings it back where it once was. True if it is being put right.
sub mend_vip ($self, $snapshot, $primary) {
    my ($cluster, $id) = ($self->cluster, $primary->{id});
    my @strays  = grep { $_ != $primary && $_->{rehearsed}{has_vip} } $snapshot->{servers}->@*;
    my $is_lost = !($primary->{rehearsed}{has_vip} // 1);
    return 0 if !@strays && !$is_lost || ($self->{told} // '') ne $id || now < ($self->{mend_at} // 0);
    return 0 if $primary->{read_only} || $self->manager->operation || !is_uncontested($snapshot, $id);

    $self->{mend_at} = now + MEND_SECONDS;
    $cluster->log->warning("the vip is not on $id alone, and is put right");
    my $mending = failure_of($self->_announce($snapshot, $id, 1, @strays));
    background($mending->on_done(sub ($error) {
        $cluster->alert(announce => $error && error_text($error));
    }));
    return 1;
}

async sub _announce ($self, $snapshot, $id, $is_certain, @strays) {
    my $cluster = $self->cluster;
    my $gate    = Regent::Act::Gate->new(cluster => $cluster);
    my %change  = (to => $cluster->server($id)->config, number => $cluster->number, is_certain => $is_certain);
    my @formers = grep { $is_certain && $_->{helper} && is_deposed($snapshot, $_->{id}) } $snapshot->{servers}->@*;
    await settle_all(map { $gate->remove_address({ %change, from => $cluster->server($_->{id})->config }) } @formers,
        @strays);
    return await $gate->announce(\%change);
}

sub _publish ($self, $id) {
    my $cluster = $self->cluster;
    return if now < ($self->{retry_at} // 0);
    my $note_outcome = sub ($record) {
        my $error = $record->{error};
        $self->{pause} =
            $error ? min(LAST_RETRY_SECONDS, $self->{pause} ? 2 * $self->{pause} : FIRST_RETRY_SECONDS) : undef;
        $self->{retry_at} = now + ($self->{pause} // 0);
        @$self{qw(told was_certain)} = ($id, 1);
        $cluster->alert(announce => $error && "the address of $id is not published, and Regent keeps trying: $error");
    };
    my $operation = Regent::Operation::Publish->create($cluster, primary => $id);
    return background($self->manager->perform($operation)->on_done($note_outcome)->else_done);
}

1;
