package Regent::Route::HAProxy::Hold;

use v5.26;
use warnings;
use experimental 'signatures';

# How one HAProxy keeps new connections waiting in the kernel's queue, and lets them in again.
#
# The way is to set the frontend's maxconn to 0. But in many releases, raising it again while a connection waits
# deadlocks HAProxy, and its watchdog kills it. There the rate of new sessions is limited to one a second instead,
# which any session in the last second has used up. That limit is global, and so holds the other frontends too.

use Regent::Util::Async 'now';

use Class::Tiny 'proxy';

use constant LONGEST_HOLD => 10;

# The first patch release of each series without that bug. It is in none from 3.1 on.
my %MENDED = ('2.6' => 20, '2.8' => 12, '3.0' => 6);

sub has_deadlock ($version) {
    my ($major, $minor, $patch) = $version =~ /\A(\d+)\.(\d+)(?:\.(\d+))?/a or return 1;
    return 0 if $major * 100 + $minor >= 301;
    return ($patch // 0) < ($MENDED{"$major.$minor"} // 9**9) ? 1 : 0;
}

# $info is from 'show info', and $maxconn the frontend's. Gives { is_held, caveat }, and the commands
# to `begin` and to `end` a hold.
sub state_from ($self, $info, $maxconn) {
    return $self->_by_rate($info) if has_deadlock($info->{Version} // '');
    my $usual = $self->_usual(maxconn => $maxconn || undef) // $info->{Maxconn};
    my $limit = 'set maxconn frontend ' . $self->proxy->frontend;
    return { is_held => !$maxconn, begin => "$limit 0", end => "$limit $usual" };
}

sub _by_rate ($self, $info) {
    my $is_limited = ($info->{SessRateLimit} // 0) == 1;
    my $usual      = $self->_usual(rate => $is_limited ? undef : 0 + $info->{SessRateLimit}) // 0;
    my $limit      = 'set rate-limit sessions global';
    my $is_held    = $self->_is_for_us($is_limited);
    my $caveat =
        "release $info->{Version} would crash if one frontend were held, so a switch holds up new connections to all";
    return { caveat => $caveat, is_held => $is_held, begin => "$limit 1", end => "$limit $usual" };
}

# The limit may be the hold of another cluster's switch. It is not if this manager has set it, or has found it there
# at its start, or if it lasts.
sub _is_for_us ($self, $is_limited) {
    if (!$is_limited) {
        @$self{qw(was_free since)} = (1, undef);
        return 0;
    }
    return !$self->{was_free} || now > ($self->{since} //= now) + LONGEST_HOLD;
}

sub note_beginning ($self) { return delete $self->{was_free} }

# The value to give back is stored, for the manager that comes after one that died in a hold.
sub _usual ($self, $name, $seen) {
    my ($memory, $key) = ($self->proxy->cluster->memory, "$name of " . $self->proxy->address);
    $memory->mark(limits => $key, $seen) if defined $seen;
    return $memory->data->{limits}{$key};
}

1;
