package Regent::Test::Model::Store;

use v5.26;
use warnings;
use experimental 'signatures';

# Stands in for Regent::State::Store. Documents outlive the manager, as JSON; so does the first version of each.

use Regent::Util::Json qw(from_json to_json);

use Class::Tiny qw(world actor documents);

sub has_file ($self, $path) { return $self->world->{files}{ $self->actor->{home} . $path } }

sub write_trouble   ($self)    { return }
sub files_set_aside ($self)    { return }
sub put_file        ($self, @) { return Future->done }

sub get ($self, $name) {
    my $text = $self->documents->{$name};
    return Future->done($text && from_json($text));
}

sub names ($self, $prefix) {
    return Future->done(sort grep { /\A\Q$prefix/ } keys $self->documents->%*);
}

sub put ($self, $name, $document) {
    my $text = to_json($document);
    return $self->world->act($self->actor,
        sub { $self->documents->{$name} = $text; $self->documents->{"first-$name"} //= $text; Future->done });
}

sub remove ($self, $name) {
    return $self->world->act($self->actor, sub { delete $self->documents->{$name}; Future->done });
}

1;
