package Regent::Test::Model::Routes;

use v5.26;
use warnings;
use experimental 'signatures';

# Stands in for Regent::Route: an address hook, which fails while the world says so.

use Regent::Util::Error 'fail';

use Class::Tiny qw(world actor), { has_hook => 1 };

sub can_withdraw ($self, $) { return $self->has_hook }

sub withdraw ($self, $change) { return $self->_hook(undef) }
sub publish  ($self, $change) { return $self->_hook($change->{to}{id}) }
sub announce ($self, $change) { return $change->{is_certain} ? $self->publish($change) : Future->done }

sub remove_address ($self, $) { return Future->done }
sub alert          ($self, @) { return Future->done }
sub proxies        ($self)    { return }
sub report         ($self, @) { return Future->done }

# A hook cannot check the lock, so a manager is not suspended between its own check and the call.
sub _hook ($self, $address) {
    my $world = $self->world;
    return Future->new                                                  if $self->actor->{dead};
    return Future->call(sub { fail(hook => 'the hook exited with 1') }) if $world->{hooks_fail};
    $world->address($address);
    return $world->act($self->actor, sub { Future->done });
}

1;
