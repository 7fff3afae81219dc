package Regent::Operation::Part;

use v5.26;
use warnings;
use experimental 'signatures';

# A piece of work that an operation holds. It shares the operation's record, and lives no longer than it.

use Scalar::Util 'weaken';

use Class::Tiny 'operation';

sub BUILD ($self, $) { return weaken $self->{operation} }

sub record  ($self) { return $self->operation->record }
sub cluster ($self) { return $self->operation->cluster }
sub gate    ($self) { return $self->operation->gate }
sub policy  ($self) { return $self->cluster->policy }
sub log     ($self) { return $self->cluster->log }
sub winner  ($self) { return $self->server($self->record->{winner}) }
sub old     ($self) { return $self->server($self->record->{primary}) }

sub server ($self, $id)   { return $self->cluster->server($id) }
sub note   ($self, $text) { return $self->operation->note($text) }

1;
